"""The benchmarks' programs at small sizes, and how the runner judges flatgrad against its peers."""

import numpy as np
import pytest

from benchmarks import comparison
from benchmarks.contestant import Contestant, Failure, Missing, forms
from benchmarks.rows import PROGRAMS
from benchmarks.workloads import plain

SMALL = {
    "rays": {"size": 6},
    "det_lu": {"n": 7},
    "dtw": {"n": 9},
    "hmm": {"steps": 20},
    "ba": {"n": 5},
    "runoff": {"days": 400},
    "md": {"side": 3},
    "fdtd": {"steps": 14},
    "lbm": {"n": 4},
    "topopt": {"ny": 2},
    "resnet": {"batch": 2, "c": 4},
    "gnn": {"nodes": 10},
    "gpt": {"depth": 1, "tokens": 8},
    "mortgages": {"loans": 12},
    "garch": {"n": 50},
    "eikonal": {"n": 12},
    "levinson": {"n": 15},
    "plasma": {"n": 50},
}
ROWS = {row.name: row for row in PROGRAMS}


def results(contestant, name):
    return [np.asarray(result) for result in contestant(name, **SMALL[name])()]


@pytest.mark.sampled
@pytest.mark.parametrize("name", ROWS)
def test_a_program_gives_numpys_value(name):
    module = plain.load(name)
    args = module.data(**SMALL[name])
    program = plain.as_written(module, args)
    expected = list(map(program, *args)) if name == "ba" else program(*args)
    value, *derivatives = results(plain.with_flatgrad, name)
    np.testing.assert_allclose(value, expected, rtol=1e-5 if value.dtype == np.float32 else 1e-10)
    assert all(np.isfinite(derivative).all() and derivative.any() for derivative in derivatives)


@pytest.mark.oracle
@pytest.mark.sampled
@pytest.mark.parametrize("name", ROWS)
def test_a_program_agrees_with_its_first_peer(name):
    pytest.importorskip("jax")
    row, found = ROWS[name], {"flatgrad": results(plain.with_flatgrad, name)}
    with Contestant(row.workload, row.others[0], row.options | SMALL[name]) as peer:  # it changes JAX's settings
        found["peer"] = peer.result()
    comparison.require_agreement(found, row)


def test_a_peer_that_is_not_installed_is_missing(tmp_path, monkeypatch):
    (tmp_path / "casadi.py").write_text("raise ModuleNotFoundError('no casadi', name='casadi')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with Contestant("plain", "casadi", {"program": "ba"}) as peer, pytest.raises(Missing, match="no casadi"):
        peer.result()


@pytest.mark.parametrize(("flagged", "line"), [(2.0, ["jax+", "2.0x (2.0-2.0)"]), (5.0, ["jax", "3.0x (3.0-3.0)"])])
@pytest.mark.parametrize("failure", [Missing, Failure])
def test_the_ratio_is_to_the_fastest_form_and_names_who_is_absent(capsys, flagged, line, failure):
    times = dict(zip(["flatgrad", "baseline", *forms("jax", False)], [[1.0], [0.5], [3.0], [flagged]], strict=True))
    outcome = comparison.Outcome(ROWS["ba"], times, dict.fromkeys(times, 0), {"casadi": failure()})
    outcome.keep_faster_forms()
    comparison.report_programs([outcome])
    cells = [cell.strip() for cell in capsys.readouterr().out.splitlines()[-1].split("|")]
    assert cells[4:6] == [line[0], f"{line[1]}, without casadi"]
    assert outcome.failed == (failure is Failure)
