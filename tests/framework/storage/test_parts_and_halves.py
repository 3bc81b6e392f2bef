"""Loading a part of a file, and half precision."""

import sys

import ml_dtypes
import numpy as np
import pytest
from oracles import assert_same
from safetensors.numpy import load_file, save_file
from scipy import sparse

import flatgrad as fg
from flatgrad import layers, tree
from flatgrad.parameters.packing import named_tree

each_container = pytest.mark.parametrize("wrap", [dict, fg.ComponentArray])


def parameters(seed, classes, dtype=np.float32):
    return layers.Chain(body=layers.Chain(layers.Dense(2, 3), np.tanh), head=layers.Dense(3, classes)).init(
        seed, dtype
    )[0]


def save_by_paths(path, params):
    leaves, structure = tree.flatten(params)
    save_file(dict(zip(structure.paths(), leaves, strict=True)), path)


@each_container
@pytest.mark.parametrize("save", [fg.save, save_by_paths, lambda path, p: fg.save(path, fg.ComponentArray(p))])
def test_what_is_skipped_may_differ_or_be_missing_on_either_side(save, wrap, tmp_path):
    old, new = parameters(0, 10) | {"pooler": np.ones(2, "f4")}, parameters(1, 2) | {"adapter": np.ones(1, "f4")}
    save(path := tmp_path / "model", old)
    found = fg.load(path, like=(like := wrap(new)), skip=["head", "*r"])
    assert type(found) is wrap and not np.shares_memory(found["adapter"], like["adapter"])
    assert_same(named_tree(found), new | {"body": old["body"]})
    with pytest.raises(
        ValueError, match=r"head.bias: expected float32 of shape \(2,\), found float32 of shape \(10,\)"
    ):
        fg.load(path, like=like, skip=["head.weight", "*r"])
    with pytest.raises(ValueError, match="adapter: missing from the file"):
        fg.load(path, like=like, skip=["head", "pooler"])
    with pytest.raises(ValueError, match="pooler: in the file, but not among the expected"):
        fg.load(path, like=like, skip=["head", "adapter"])
    with pytest.raises(ValueError, match="skip: no parameter is named 'haed'"):
        fg.load(path, like=like, skip="haed")


@each_container
def test_a_skipped_name_of_a_tied_array_follows_the_other(wrap, tmp_path):
    save_by_paths(tmp_path / "model", {"embedding": np.ones(2)})
    found = fg.load(tmp_path / "model", wrap(embedding=(shared := np.zeros(2)), head=shared), "head")
    assert np.shares_memory(found["embedding"], found["head"]) and np.all(found["head"] == 1) and not shared.any()


def test_a_sparse_array_beside_a_skipped_one_keeps_its_pattern(tmp_path):
    fg.save(tmp_path / "model", {"links": sparse.csr_array(np.eye(2)), "head": np.ones(1)})
    like = {"links": sparse.csr_array(np.eye(2)[::-1]), "head": np.zeros(2)}
    with pytest.raises(ValueError, match=r"links: expected .*another sparsity pattern"):
        fg.load(tmp_path / "model", like, skip="head")
    assert_same(fg.load(tmp_path / "model", like, skip=["head", "links"])["links"].toarray(), np.eye(2)[::-1])


def test_skip_needs_a_template_and_names():
    with pytest.raises(TypeError, match="skip needs like="):
        fg.load("model", skip="head")
    with pytest.raises(TypeError, match="skip takes a name or a pattern"):
        fg.load("model", {}, skip={"head": True})


@each_container
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_comes_back_bit_for_bit(dtype, wrap, tmp_path):
    whole = [wrap(every=np.arange(2**16, dtype=np.uint16).view(dtype).reshape(256, 256).T), dtype(1.5)]
    fg.save(tmp_path / "model", whole)
    for found in (fg.load(tmp_path / "model"), fg.load(tmp_path / "model", like=whole)):
        assert [type(x) for x in found] == [wrap, dtype] and found[0]["every"].flags.writeable
        assert [(x.dtype, x.tobytes()) for x in tree.leaves(found)] == [
            (dtype, x.tobytes()) for x in tree.leaves(whole)
        ]
    assert all(x.dtype == dtype for x in load_file(tmp_path / "model").values())


def test_another_programs_bfloat16_is_widened_unless_the_template_has_it(tmp_path, monkeypatch):
    params = parameters(0, 2, ml_dtypes.bfloat16)
    save_by_paths(tmp_path / "theirs", params)
    fg.save(tmp_path / "ours", params)
    assert_same(fg.load(tmp_path / "theirs", like=parameters(1, 2, ml_dtypes.bfloat16)), params)
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    assert_same(fg.load(tmp_path / "theirs", like=parameters(1, 2)), tree.map(lambda x: x.astype("f4"), params))
    with pytest.raises(ValueError, match="bfloat16 needs ml_dtypes"):
        fg.load(tmp_path / "ours")
