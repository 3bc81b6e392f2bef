"""Each technique on its own small program. On a new card these tell what is broken, and the sanitisers run them."""

import pytest

from flatgrad.ad.compiler.cuda import executable, trials


@pytest.mark.sampled
@pytest.mark.parametrize("way", trials._PROGRAMS)
def test_it_passes_its_trial(cupy, monkeypatch, way):
    monkeypatch.setattr(trials, "_verdicts", {})
    assert trials.unsound(cupy, [way], executable._run_trial) == set()
