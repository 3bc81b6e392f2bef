"""Measure one case: `measure.py NAME` prints what it finds as lines of JSON, each as soon as it is known.

The process forks once for `value_and_grad` and once for its `jit`, so neither sees what the other left in the package.
"""

import json
import os
import signal
import sys
import time
import traceback
import warnings

import numpy as np
from drivers import CASES

import flatgrad as fg

CPU_LIMITS = {"grad": 20, "jit": 30}
MARK = "FOUND "  # packages print too


class OutOfTime(BaseException):
    """Not an Exception, which a package might catch."""


def report(**fields):
    print("\n" + MARK + json.dumps(fields), flush=True)


def cpu_time():
    """With that of the C compiler."""
    return sum(os.times()[:4])


def time_per_call(f, x, budget=0.1):
    start, calls = time.process_time(), 0
    while calls < 2 or time.process_time() - start < budget:
        for _ in range(1 + calls // 4):
            f(x)
            calls += 1
    return (time.process_time() - start) / calls


def differences(f, x, step):
    """The value, and the gradient by central differences."""
    slopes = [(float(f(x + h)) - float(f(x - h))) / (2 * h.sum()) for h in np.diag(step * np.abs(x))]
    return float(f(x.copy())), slopes


def agrees(x, got, wanted, tolerance):
    """Compare sensitivities to relative changes, which share a unit, above the noise of the differences."""
    ours, theirs = got[1] * x, wanted[1] * x
    noise = 1e-7 * np.abs(theirs).max() + 1e-8 * abs(wanted[0])
    return np.isclose(got[0], wanted[0], 1e-6, 0) and np.allclose(ours, theirs, tolerance, noise)


def attempt(mode, f, points, wanted, tolerance):
    def give_up(*_):
        raise OutOfTime(f"over {CPU_LIMITS[mode]} CPU seconds")

    signal.signal(signal.SIGPROF, give_up)
    signal.setitimer(signal.ITIMER_PROF, CPU_LIMITS[mode], 1)
    start = cpu_time()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        try:
            g = fg.jit(fg.value_and_grad(f)) if mode == "jit" else fg.value_and_grad(f)
            got = [g(points[0].copy())]
            report(**{f"{mode} seconds": cpu_time() - start})
            if mode == "jit":  # a second point shows a value that the trace kept from the first
                got.append(g(points[1].copy()))
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
    got = [(float(value), np.asarray(gradient).tolist()) for value, gradient in got]
    fallbacks = [str(each.message) for each in caught if each.category is fg.FallbackWarning]
    if not all(agrees(*each, tolerance) for each in zip(points, got, wanted, strict=False)):
        report(**{mode: "WRONG", f"{mode} reason": f"got {got}, wanted {wanted[: len(got)]}"})
        return
    report(**{mode: "fallback", f"{mode} reason": fallbacks[0]} if fallbacks else {mode: "right"})
    if mode == "jit":
        report(**{"jit call": time_per_call(g, points[0])})


def main(name):
    warnings.simplefilter("ignore")
    case = CASES[name]
    f, x0 = case.make()
    points = [x0, x0 * (1 + 0.05 * (-1) ** np.arange(len(x0)))]
    wanted = [differences(f, x, case.step) for x in points]
    report(**{"plain call": time_per_call(f, x0)})
    for mode in CPU_LIMITS:
        if (child := os.fork()) == 0:
            try:
                attempt(mode, f, points, wanted, case.tolerance)
            except BaseException as error:
                outcome = "slow" if isinstance(error, OutOfTime) else "error"
                reason = f"{type(error).__name__}: {error}"
                report(**{mode: outcome, f"{mode} reason": reason, f"{mode} traceback": traceback.format_exc()})
            os._exit(0)
        if status := os.waitpid(child, 0)[1]:
            report(**{mode: "error", f"{mode} reason": f"the process ended with wait status {status}"})


if __name__ == "__main__":
    main(sys.argv[1])
