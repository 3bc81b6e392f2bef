"""Files that each format version wrote must open, whole, for ever. Never write those in saved/ again."""

import shutil
from pathlib import Path

import numpy as np
import scipy.sparse
from oracles import assert_same

import flatgrad as fg
from flatgrad import optim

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


def test_a_tree_of_version_1():
    found = fg.load(SAVED / "tree-1.safetensors")
    assert repr(found) == repr(a_tree()) and found["tied"] is found["z"][0]
    assert_same(found["sparse"].toarray(), a_tree()["sparse"].toarray())


def test_a_run_of_version_1_resumes(tmp_path):
    resumed, whole = a_run(6, path=shutil.copy(SAVED / "run-1.safetensors", tmp_path), resume=True), a_run(6)
    assert_same([resumed.params, resumed.history["loss"]], [whole.params, whole.history["loss"]])
