"""NumPy's and SciPy's own tests, replayed with traced arguments."""

import os
import pickle

import numpy as np
import pytest
from replay import sweep
from replay.calls import SUITES, Call, Record

import flatgrad as fg
from flatgrad.ad.core import state


@pytest.mark.slow
@pytest.mark.parametrize("suite", SUITES)
def test_the_calls_of_a_suite_match_or_are_refused(suite):
    most, seed = int(os.environ.get("FLATGRAD_CALLS", 40)), int(os.environ.get("FLATGRAD_SEED", 0))
    results = sweep.sweep(sweep.own_calls([suite]), most, most // 10, seed=seed)
    assert any(result.outcome.kind == "same" for result in results)
    assert all(result.outcome.kind in sweep.HARMLESS for result in results), sweep.report(results)


def test_the_replay_tells_each_kind_of_fault(monkeypatch):
    def spin(x):
        while True:
            pass

    def strict(x):
        raise ValueError

    pairs = {
        "same": (np.sin, np.sin),
        "refused": (np.sin, lambda x: x.view(int)),
        "value": (np.sin, np.cos),
        "shape": (np.sin, np.sum),
        "dtype": (np.sin, np.float32),
        "derivative": (np.sin, lambda x: np.sin(fg.stop_gradient(x))),
        "lost error": (strict, np.sin),
        "other error": (strict, lambda x: x[5]),
        "failure": (np.sin, strict),
        "hang": (np.sin, fg.as_is(spin)),
        "crash": (np.sin, lambda x: os._exit(1)),
    }
    monkeypatch.setattr(sweep, "SECONDS", 1)
    monkeypatch.setattr(Record, "load", lambda self: Call(either, None, pickle.loads(self.pickled), {}))

    def either(x, kind):
        return pairs[kind][bool(state.traces)](x)

    records = [Record(kind, "", "", pickle.dumps((np.array([1.0, 2.0]), kind))) for kind in pairs]
    results = sweep.sweep(records, 1, 0, ["jvp"])
    assert {result.record.name: result.outcome.kind for result in results} == {kind: kind for kind in pairs}
