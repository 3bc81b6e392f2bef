"""Gillespie's algorithm for the expression of a gene, in plain Python with NumPy's generator: about 400,000 reactions
of four kinds. Both contestants compile the same function and make the same draws."""

import numpy as np

RATES = np.array([10.0, 1.0, 10.0, 0.1])  # transcription, decay of mRNA, translation, decay of protein


def simulate(rates, end, rng):
    t, mrna, protein, area = 0.0, 0, 0, 0.0
    while t < end:
        made, lost, translated, degraded = rates[0], rates[1] * mrna, rates[2] * mrna, rates[3] * protein
        total = made + lost + translated + degraded
        wait = rng.exponential(1 / total)
        t += wait
        area += protein * wait
        pick = rng.random() * total
        if pick < made:
            mrna += 1
        elif pick < made + lost:
            mrna -= 1
        elif pick < made + lost + translated:
            protein += 1
        else:
            protein -= 1
    return area / t, protein


def _timed(compiled):
    return lambda: compiled(RATES, 2000.0, np.random.default_rng(0))


def with_flatgrad():
    import flatgrad as fg

    return _timed(fg.jit(simulate))


def with_numba():
    import numba

    return _timed(numba.njit(simulate))
