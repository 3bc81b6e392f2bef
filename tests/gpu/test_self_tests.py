"""Each feature's self-test. On a new GPU these show what is broken, and the sanitisers run them."""

import pytest

from flatgrad.ad.compiler.cuda import executable, self_tests


@pytest.mark.sampled
@pytest.mark.parametrize("feature", self_tests._PROGRAMS)
def test_each_feature_passes_its_self_test(cupy, monkeypatch, feature):
    monkeypatch.setattr(self_tests, "_passed", {})
    assert self_tests.failing(cupy, [feature], executable._run_self_test) == set()
