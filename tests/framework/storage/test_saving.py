import dataclasses
import functools
import json
import os
from typing import NamedTuple

import numpy as np
import pytest
import safetensors.numpy
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import flatgrad as fg
from flatgrad import ComponentArray, optim, tree


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file.safetensors"


def assert_identical(found, expected):
    (found, structure), (expected, own) = tree.flatten(found), tree.flatten(expected)
    assert structure == own
    for a, b in zip(found, expected, strict=True):
        assert type(a) is type(b)
        if isinstance(b, np.ndarray | np.generic):
            assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
        else:
            assert repr(a) == repr(b)


DTYPES = st.sampled_from(["?", "u1", "i2", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"])
ARRAYS = arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0, max_side=3))
LEAVES = st.one_of(
    ARRAYS,
    ARRAYS.map(lambda a: a.T[()]),
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.complex_numbers(),
    st.text('a"ü\n'),
)
KEYS = st.sampled_from(["a", "b", "a.b", "", "value", "__metadata__", "ü", 0, 1.5, (1, "a"), None])
TREES = st.recursive(LEAVES, lambda t: st.lists(t) | st.tuples(t, t) | st.dictionaries(KEYS, t), max_leaves=8)


@settings(derandomize=True, deadline=None, max_examples=50, database=None)
@given(whole=TREES)
def test_any_tree_comes_back(tmp_path_factory, whole):
    path = tmp_path_factory.getbasetemp() / "tree"
    fg.save(path, whole)
    assert_identical(fg.load(path), whole)
    assert_identical(fg.load(path, like=whole), whole)


def test_ties_views_and_byte_order(path):
    w = np.arange(6.0).reshape(2, 3)
    fg.save(
        path,
        {"w": w, "again": w, "strided": w[::-1, ::2], "big": w.astype(">f8"), "spread": np.broadcast_to(w[0], (2, 3))},
    )
    back = fg.load(path)
    assert back["w"] is back["again"] and back["w"].flags.writeable
    assert back["strided"].tolist() == [[3, 5], [0, 2]] and back["big"].tolist() == w.tolist()
    assert back["spread"].tolist() == [[0, 1, 2]] * 2


def test_the_format_is_version_2(path):
    fg.save(path, {"z": np.complex64([1 + 2j]), "rate": 0.5})
    with safetensors.safe_open(path, "numpy") as file:
        assert file.metadata()["flatgrad.version"] == "2" and file.get_tensor("z").tolist() == [[1, 2]]
        assert json.loads(file.metadata()["flatgrad.tree"]) == {
            "type": "dict",
            "keys": ["z", "rate"],
            "items": [{"type": "array", "tensor": "z", "complex": True}, {"type": "float", "value": "0.5"}],
        }


def test_component_arrays_and_dicts_load_as_each_other(path):
    w = np.float32([1, 2])
    named = {"encoder": {"w": w}, "decoder": {"w": w, "steps": np.arange(2)}, "k": np.float32(3)}
    p = ComponentArray(named)
    fg.save(path, [p, np.stack([p, p])])
    assert_identical(fg.load(path), [p, np.stack([p, p])])
    fg.save(path, p)
    assert_identical(fg.load(path, like=named), named)
    fg.save(path, dict(reversed(named.items())))
    assert_identical(fg.load(path, like=0 * p), p)
    fg.save(path, named | {"encoder": {"w": w + 1}})
    with pytest.raises(ValueError, match=r"decoder\.w: expected the same array as encoder\.w"):
        fg.load(path, like=p)


def test_sparse_arrays_keep_their_pattern(path):
    dense = np.array([[0.0, 1.0, 0.0], [2.0, 0.0, 3.0]])
    matrices = [scipy.sparse.csr_array(dense), scipy.sparse.csc_array(dense), scipy.sparse.coo_array(dense)]
    fg.save(path, (matrices, ComponentArray(A=matrices[1], k=1.0)))
    back, p = fg.load(path)
    assert [(m.format, m.toarray().tolist()) for m in [*back, p.A]] == [
        (f, dense.tolist()) for f in ("csr", "csc", "coo", "csc")
    ]
    fg.save(path, {"A": matrices[0]})
    assert fg.load(path, like={"A": 0.5 * matrices[0]})["A"].toarray().tolist() == dense.tolist()
    with pytest.raises(ValueError, match=r"A: expected .* another sparsity pattern"):
        fg.load(path, like={"A": scipy.sparse.csr_array(dense[::-1])})


class Pair(NamedTuple):
    left: object
    right: object


@dataclasses.dataclass
class Model:
    weights: object
    activation: object


def test_classes_and_functions_come_from_the_template(path):
    fg.save(path, Pair(np.ones(2), 1))
    assert_identical(fg.load(path), {"left": np.ones(2), "right": 1})
    model = Model(Pair(np.ones(2), 1), np.tanh)
    fg.save(path, model)
    assert_identical(fg.load(path, like=Model(Pair(np.zeros(2), 0), np.tanh)), model)
    with pytest.raises(ValueError, match="activation was a function"):
        fg.load(path)


@pytest.mark.parametrize("run", [lambda f: f, fg.jit], ids=["plain", "jit"])
def test_an_optimiser_continues_after_a_load(path, run):
    opt = optim.adam(optim.cosine_decay_schedule(0.2, 6))

    @run
    def step(p, state):
        updates, state = opt.update(2 * p, state)
        return optim.apply_updates(p, updates), state

    straight = resumed = 1.0, opt.init(1.0)
    for i in range(6):
        straight, resumed = step(*straight), step(*resumed)
        if i == 2:
            fg.save(path, resumed)
            resumed = fg.load(path)
    assert resumed[0] == straight[0] == pytest.approx(0.3209365231, abs=1e-10)


def test_the_state_of_wrapped_optimisers(path):
    p = ComponentArray(a=np.ones(2), b=np.ones(3), c=1.0)
    groups = optim.partition({"x": optim.adam(0.1), "y": optim.sgd(0.1, 0.9)}, {"a": "x", "b": "y", "c": "x"})
    opt = optim.apply_if_finite(optim.MultiSteps(groups, 1), 3)
    state = optim.adjust(opt.update(p, opt.init(p), p)[1], learning_rate=0.5)
    fg.save(path, state)
    assert_identical(fg.load(path), state)
    assert_identical(fg.load(path, like=opt.init(p)), state)
    fg.save(path, optim.adam(0.1).init(p))
    with pytest.raises(ValueError, match=r"expected State.*weight_decay"):
        fg.load(path, like=optim.adamw(0.1).init(p))


@pytest.mark.oracle
def test_a_file_from_pytorch(path):
    import safetensors.torch
    import torch

    tensors = {"layer.weight": torch.arange(6.0).reshape(2, 3), "layer.bias": torch.tensor([1.5, -2]).bfloat16()}
    safetensors.torch.save_file(tensors, path, {"format": "pt"})
    expected = {"bias": np.float32([1.5, -2]), "weight": np.arange(6, dtype=np.float32).reshape(2, 3)}
    assert_identical(fg.load(path), {f"layer.{name}": array for name, array in expected.items()})
    p = ComponentArray(layer=expected)
    assert_identical(fg.load(path, like=0 * p), p)
    with pytest.raises(ValueError, match=r"layer\.bias: in the file, but not among"):
        fg.load(path, like={"layer": {"weight": expected["weight"]}})


@pytest.mark.parametrize(
    ("like", "message"),
    [
        (
            {"layer": {"w": np.ones((3, 2))}},
            r"layer.w: expected float64 of shape \(3, 2\), found float64 of shape \(2, 3\)",
        ),
        ({"layer": {"w": np.ones((2, 3), np.float32)}}, "layer.w: expected float32"),
        (ComponentArray(layer={"w": np.ones(6)}), r"layer.w: expected float64 of shape \(6,\)"),
        ({"layer": {"w": np.ones((2, 3)), "b": 0.0}}, "layer.b: missing from the file"),
        ({"layer": {}}, "layer.w: in the file, but not among"),
        ({"layer": np.ones(1)}, "layer: expected float64 of shape .*, found dict"),
        ({"layer": {"w": {}}}, "layer.w: expected dict"),
    ],
)
def test_a_mismatch_names_the_file_and_the_leaf(path, like, message):
    fg.save(path, {"layer": {"w": np.ones((2, 3))}})
    with pytest.raises(ValueError, match=f"file.safetensors: {message}"):
        fg.load(path, like)


def test_bad_files_are_named(path):
    fg.save(path, {"w": np.ones(50)})
    whole = path.read_bytes()
    for length in (0, 5, 40, len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=r"file\.safetensors: it is truncated"):
            fg.load(path)
    for version, description, message in [
        ("3", "null", "format version 3"),
        ("2", "null", "checksums are missing"),
        ("1", '{"type": "array"}', "damaged"),
        ("1", "{", "damaged"),
    ]:
        safetensors.numpy.save_file(
            {"w": np.ones(1)}, path, {"flatgrad.version": version, "flatgrad.tree": description}
        )
        with pytest.raises(ValueError, match=rf"file\.safetensors: .*{message}"):
            fg.load(path)
    with pytest.raises(FileNotFoundError, match="absent"):
        fg.load(path.with_name("absent"))


def test_a_refused_save_leaves_the_old_file(path):
    fg.save(path, 1)
    path.chmod(0o640)
    for leaf in (np.random.default_rng(0), np.array(["text"]), np.ma.masked_all(2), np.ones(1, np.longdouble)):
        with pytest.raises(TypeError, match=r"a\[0\]: cannot save"):
            fg.save(path, {"a": [leaf]})
    with pytest.raises(TypeError, match="cannot save a TracedArray"):
        fg.grad(lambda x: fg.save(path, x))(1.0)
    assert fg.load(path) == 1
    fg.save(path, 2)
    assert os.listdir(path.parent) == [path.name] and path.stat().st_mode & 0o777 == 0o640


def test_swapped_arguments_are_named():
    with pytest.raises(TypeError, match=r"the order is save\(path, tree\)"):
        fg.save({"w": np.ones(2)}, "model.safetensors")


def test_no_flipped_bit_goes_unnoticed(path):
    whole = {"w": np.float32([1, 2]), "n": 3}
    fg.save(path, whole)
    saved, refused = path.read_bytes(), 0
    for bit in range(8 * len(saved)):
        damaged = bytearray(saved)
        damaged[bit // 8] ^= 1 << bit % 8
        path.write_bytes(damaged)
        try:
            assert repr(fg.load(path)) == repr(whole)  # as when a space in the header has become another
        except ValueError as error:
            refused += 1
            assert bit < 8 * (len(saved) - 8) or "w does not match its checksum" in str(error)
    assert refused > 7.9 * len(saved)


class Scaler:
    def __init__(self, weight):
        self.inner = {"weight": weight}

    def __call__(self, x):
        return self.inner["weight"] * x


def test_a_callable_that_holds_weights_is_refused(path):
    weight = np.ones(2)
    for leaf in (Scaler(weight), Scaler(weight[0]), Scaler(weight).__call__, functools.partial(np.dot, weight)):
        with pytest.raises(TypeError, match=r"model: cannot save .* holds arrays"):
            fg.save(path, {"model": leaf})
    functions = [Scaler(2), fg.layers.Dense(1, 1), fg.jit(np.sin), lambda x: weight * x]
    fg.save(path, functions)
    assert fg.load(path, like=functions) == functions


def test_a_checkpoint_in_shards_loads_from_its_index(path):
    index = path.with_name("model.safetensors.index.json")
    for name, value in {"a": 1.0, "b": 2.0}.items():
        safetensors.numpy.save_file({name: np.array([value])}, path.with_name(f"{name}.safetensors"))
    index.write_text(json.dumps({"metadata": {}, "weight_map": {name: f"{name}.safetensors" for name in "ab"}}))
    assert fg.load(index, like=fg.ComponentArray(b=[0.0], a=[0.0])).data.tolist() == [2, 1]
    for shard, message in [
        ("b.safetensors", "a: missing from b"),
        ("../a", "same folder"),
        (index.name, "same folder"),
    ]:
        index.write_text(json.dumps({"weight_map": {"a": shard}}, indent=2))
        with pytest.raises(ValueError, match=message):
            fg.load(index)
