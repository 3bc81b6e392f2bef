"""What the released commits offered, pickled and saved still works. samples.py says how their folders were made."""

import functools
import gzip
import json
import pickle
import pickletools
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy
from oracles import assert_same
from released import samples

import flatgrad as fg
from flatgrad import moved

HERE = Path(__file__).parent
RELEASES = ["770a117", "42a9eab", "0.2.0"]
PUBLIC = samples.public_names()
PICKLES = {
    release: pickle.loads(gzip.decompress((HERE / release / "pickles.pickle.gz").read_bytes())) for release in RELEASES
}
each_release = pytest.mark.parametrize("release", RELEASES)


@functools.cache
def expected(name):
    make, use = samples.THINGS[name]
    return use(make())


@each_release
def test_every_name_imports_and_takes_the_same_arguments(release):
    for path, old in json.loads((HERE / release / "names.json").read_text()).items():
        new, positional = samples.parameters(PUBLIC[path]), old[: old.index("*")] if old else []
        assert [p.partition("=")[0] for p in new[: len(positional)]] == [p.partition("=")[0] for p in positional], path
        for parameter in old:  # a required one may gain a default
            assert any(parameter in (own, own.partition("=")[0]) for own in new), f"{path}: {parameter}"


@each_release
def test_a_pickled_name_is_the_same_thing(release):
    for path, thing in pickle.loads(PICKLES[release]["names"]).items():
        assert thing is PUBLIC[path], path


@pytest.mark.parametrize(("release", "name"), [(r, name) for r in RELEASES for name in PICKLES[r] if name != "names"])
def test_a_pickle_works_as_a_new_object_does(release, name):
    if name == "minimum" and np.lib.NumpyVersion(scipy.__version__) >= "1.18.0":
        pytest.skip("it holds a LinearOperator, and SciPy 1.18 cannot read those of earlier versions")
    found, wanted = samples.THINGS[name][1](pickle.loads(PICKLES[release][name])), expected(name)
    if name.startswith("optimisers"):  # there are more of them now
        wanted = {key: wanted[key] for key in found}
    assert_same(found, wanted, rtol=1e-7)


@each_release
def test_a_pickle_loads_before_flatgrad_is_imported(release):
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer).rate)"
    run = subprocess.run([sys.executable, "-c", code], input=PICKLES[release]["flat vector"], capture_output=True)
    assert run.stdout.strip() == b"0.5", run.stderr


def test_the_table_of_moves_hides_no_module():
    for old, _, _ in moved._MOVES:
        path = Path(fg.__file__).parent.joinpath(*old.split("."))
        exists = path.with_suffix(".py").exists() or (path / "__init__.py").exists()
        assert exists == hasattr(sys.modules[f"flatgrad.{old}"], "__file__"), old


@each_release
def test_a_saved_tree_loads_whole(release):
    like = samples.saved_tree() | {"output": samples.called(samples.network())}
    for saved in (fg.load(HERE / release / "saved.safetensors", template) for template in (None, like)):
        assert saved["leaves"][-1][0] is saved["leaves"][-1][1] and saved["vector"].axes is like["vector"].axes
        np.testing.assert_equal(saved["leaves"], like["leaves"])
        for name in ("vector", "layers", "output"):  # so a seed still gives the same network
            assert_same(saved[name], like[name])
        assert_same(samples.descend(3, saved["descent"])[0], samples.descend(6)[0])


@each_release
def test_a_saved_run_resumes(release, tmp_path):
    path = shutil.copy(HERE / release / "run.safetensors", tmp_path)
    resumed, whole = samples.trained(path, 4, resume=True), samples.trained(None, 4)
    assert_same((resumed.params, resumed.history["loss"]), (whole.params, whole.history["loss"]))


def strings(thing):
    return [text for _, text, _ in pickletools.genops(pickle.dumps(thing)) if isinstance(text, str)]


def test_public_things_pickle_under_their_public_names():
    assert [path for path, thing in PUBLIC.items() if strings(thing) != path.split(":")] == []
    assert [path for path, thing in PUBLIC.items() if pickle.loads(pickle.dumps(thing)) is not thing] == []
    assert {"flatgrad", "ComponentArray"} <= {*strings(samples.flat_vector())}
    assert strings(fg.layers.Dense(2, 2))[:2] == ["flatgrad.layers", "Dense"]


@pytest.mark.parametrize("name", [name for name in fg._MODULES if name not in ("numpy", "scipy")])
def test_dir_shows_only_the_public_names(name):
    assert dir(getattr(fg, name)) == sorted(getattr(fg, name).__all__)
    assert dir(fg) == sorted([*fg.__all__, *fg._MODULES])
