"""Files that each format version wrote must open, whole, for ever. Never write those in saved/ again."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from oracles import assert_same

import flatgrad as fg
from flatgrad import optim
from flatgrad.storage.saving import FORMAT_VERSION

SAVED = Path(__file__).parent / "saved"


def a_tree():
    tied = np.array([1.0, 2.0])
    return {
        "z": (tied, np.array([[1 + 2j]], np.complex128), [3, 0.5, "text", None, True]),
        "a": fg.ComponentArray(w=np.arange(6, dtype=np.float32).reshape(2, 3), b=np.float32(7)),
        "sparse": scipy.sparse.csr_array(np.array([[0.0, 4.0], [5.0, 0.0]])),
        "tied": tied,
    }


def a_run(epochs, **options):
    params = fg.ComponentArray(w=np.array([1.0, -2.0]))
    return fg.fit(lambda p, *_: np.sum(p.w**2), params, optim.adamw(0.1), epochs=epochs, progress=False, **options)


def a_mixed_vector():
    return fg.ComponentArray(r=np.array([1.0, 2.0]), z=np.array([3j]))


versions = pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))


@versions
def test_a_tree(version):
    found = fg.load(SAVED / f"tree-{version}.safetensors")
    assert repr(found) == repr(a_tree()) and found["tied"] is found["z"][0]
    assert_same(found["sparse"].toarray(), a_tree()["sparse"].toarray())


@versions
def test_a_run_resumes(version, tmp_path):
    path = shutil.copy(SAVED / f"run-{version}.safetensors", tmp_path)
    resumed, whole = a_run(6, path=path, resume=True), a_run(6)
    assert_same([resumed.params, resumed.history["loss"]], [whole.params, whole.history["loss"]])


@versions
def test_a_vector_of_real_and_complex_components(version):
    path, like = SAVED / f"mixed-{version}.safetensors", 0 * a_mixed_vector()
    assert_same(fg.load(path, like=like).to_tree(), a_mixed_vector().to_tree())
    assert (fg.load(path).axes is like.axes) == (version > 1)
