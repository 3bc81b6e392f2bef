import numpy as np
import pytest

import flatgrad as fg


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
@pytest.mark.parametrize("swapped", [False, True])
def test_the_gradient_of_a_short_filter_takes_no_product_of_two_long_vectors(mode, swapped, monkeypatch):
    rng = np.random.default_rng(0)
    signal, taps = rng.normal(size=3000), rng.normal(size=6)

    def filtered(taps):
        return np.convolve(taps, signal, mode) if swapped else np.convolve(signal, taps, mode)

    weights = rng.normal(size=filtered(taps).shape)
    expected = [filtered(unit) @ weights for unit in np.eye(len(taps))]
    _, pullback = fg.vjp(filtered, taps)
    convolve, work = np.convolve, []

    def counted(a, v, mode="full"):
        shorter, longer = sorted([len(a), len(v)])
        work.append(shorter * (longer - shorter + 1 if mode == "valid" else longer))
        return convolve(a, v, mode)

    monkeypatch.setattr(np, "convolve", counted)
    np.testing.assert_allclose(pullback(weights)[0], expected, rtol=1e-11)
    assert sum(work) <= 2 * len(signal) * len(taps)
