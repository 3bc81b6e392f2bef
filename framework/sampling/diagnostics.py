"""Rank-normalised split R-hat and the bulk effective sample size (Vehtari et al., 2021)."""

import functools
import statistics

import numpy as np

FEWEST_DRAWS = 4
_BLOCK = 2**16  # elements per block, so that a block stays in the cache


@functools.lru_cache(1)
def _normal_scores(count: int) -> np.ndarray:
    """The normal quantiles of the ranks 1, 1.5, 2 and so on up to ``count``, with Blom's offset."""
    quantiles = (np.arange(2, 2 * count + 1) / 2 - 3 / 8) / (count + 1 / 4)
    return np.array(list(map(statistics.NormalDist().inv_cdf, quantiles.tolist())))


def _scores(ascending: np.ndarray, places: np.ndarray) -> np.ndarray:
    """The normal scores of sorted rows, scattered back to the flat indices ``places``. Ties share their mean rank."""
    count = ascending.shape[1]
    is_first = np.ones(ascending.shape, bool)
    np.not_equal(ascending[:, 1:], ascending[:, :-1], out=is_first[:, 1:])
    firsts = np.flatnonzero(is_first)
    lengths = np.diff(firsts, append=is_first.size)
    starts = firsts - np.repeat(np.arange(0, is_first.size, count), np.count_nonzero(is_first, 1))
    scores = np.empty(is_first.size)
    scores[places.ravel()] = np.repeat(_normal_scores(count)[2 * starts + lengths - 1], lengths)
    return scores


def _sorted(rows: np.ndarray, stable: bool) -> tuple[np.ndarray, np.ndarray]:
    places = np.argsort(rows, stable=stable) + np.arange(0, rows.size, rows.shape[1])[:, None]
    return rows.take(places), places


def _variances(chains: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The within-chain variance, and the estimate of the total variance that adds the between-chain variance."""
    n, means = chains.shape[2], np.mean(chains, 2)
    centred = chains - means[..., None]
    within = np.mean(np.vecdot(centred, centred), 1) / (n - 1)
    return within, within * (n - 1) / n + np.var(means, 1, ddof=1)


def _effective_size(chains: np.ndarray, within: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """The effective sample size, by Geyer's initial monotone sequence of paired autocorrelations (1992)."""
    _, m, n = chains.shape
    length = 1 << (2 * n - 1).bit_length()
    spectra = np.fft.rfft(chains - np.mean(chains, 2, keepdims=True), length)
    covariances = np.fft.irfft(np.mean(spectra.real**2 + spectra.imag**2, 1), length)[:, :n] / n
    correlations = 1 - (within[:, None] - covariances) / whole[:, None]
    correlations[:, 0] = 1
    count = max((n - 1) // 2, 1)
    evens = correlations[:, : 2 * count : 2]
    pairs = evens + correlations[:, 1 : 2 * count : 2]
    is_over = np.logical_or.accumulate((pairs <= 0) | (np.arange(count) == count - 1), 1)
    last = np.arange(len(pairs)), np.argmax(is_over, 1)
    rest = np.where(pairs[last] >= 0, evens[last], np.maximum(evens[last], 0))
    time = 2 * np.sum(np.minimum.accumulate(pairs, 1), 1, where=~is_over) - 1 + rest
    return np.where(whole > 0, m * n / np.maximum(time, 1 / np.log10(m * n)), m * n)


def _of_block(draws: np.ndarray) -> np.ndarray:
    half = draws.shape[1] // 2
    halves = np.concatenate([draws[:, :half], draws[:, -half:]]).transpose(2, 0, 1)
    ascending, places = _sorted(np.ascontiguousarray(halves).reshape(len(halves), -1), stable=False)
    middle = ascending.shape[1] // 2
    median = np.mean(ascending[:, middle - 1 : middle + 1], 1, keepdims=True)
    # Two monotone runs, which a stable sort only has to merge.
    distances, order = _sorted(np.abs(ascending - median), stable=True)
    bulk = _scores(ascending, places).reshape(halves.shape)
    tails = _scores(distances, places.take(order)).reshape(halves.shape)
    (within, whole), (within_tails, whole_tails) = _variances(bulk), _variances(tails)
    both = np.sqrt(np.fmax(whole / within, whole_tails / within_tails)), _effective_size(bulk, within, whole)
    return np.where(np.isnan(ascending[:, -1]), np.nan, both)


def r_hat_and_ess(draws: np.ndarray) -> np.ndarray:
    """R-hat and the effective sample size, of shape ``(2, size)``, from draws of shape ``(chains, draws, size)``. Both
    are NaN if there are too few draws, and R-hat is NaN for a constant."""
    chains, count, size = draws.shape
    if count < FEWEST_DRAWS:
        return np.full((2, size), np.nan)
    width = max(_BLOCK // (chains * count), 1)
    with np.errstate(all="ignore"):
        return np.concatenate([_of_block(draws[..., k : k + width]) for k in range(0, size, width)], 1)
