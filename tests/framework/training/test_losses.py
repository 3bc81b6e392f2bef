import numpy as np
import pytest
from oracles import assert_same, check_everything

import flatgrad as fg
from flatgrad import losses

rng = np.random.default_rng(0)
X, Y = 2 * rng.normal(size=(2, 5, 3))
KEEP = np.array([True, False, True, True, False])
TABLE = {
    "mse": (losses.mse, "mse_loss", Y),
    "mae": (losses.mae, "l1_loss", Y),
    "huber": (lambda *a: losses.huber(*a, delta=1.5), "huber_loss", Y),
    "binary": (losses.binary_cross_entropy, "binary_cross_entropy_with_logits", rng.random((5, 3))),
    "labels": (losses.cross_entropy, "cross_entropy", np.array([0, 2, 1, 1, 0])),
    "probabilities": (losses.cross_entropy, "cross_entropy", rng.dirichlet(np.ones(3), 5)),
}


def mask_for(loss):
    return KEEP if loss is losses.cross_entropy else KEEP[:, None]


def by_torch(name, target, rows):
    import torch

    x = torch.tensor(X, requires_grad=True)
    options = {"delta": 1.5} if name == "huber_loss" else {}
    value = getattr(torch.nn.functional, name)(x[rows], torch.tensor(target)[rows], **options)
    value.backward()
    return value.detach().numpy(), x.grad.numpy()


@pytest.mark.oracle
@pytest.mark.parametrize("run", [lambda f: f, fg.jit], ids=["plain", "jit"])
def test_match_pytorch_and_ignore_what_is_masked(run):
    def spoiled(x):
        return np.where(KEEP.reshape(-1, *[1] * (x.ndim - 1)), x, np.nan if x.dtype.kind == "f" else -100)

    def everything(x, targets):
        return [
            (fg.value_and_grad(loss)(x, y), fg.value_and_grad(loss)(spoiled(x), spoiled(y), mask_for(loss)))
            for (loss, _, _), y in zip(TABLE.values(), targets, strict=True)
        ]

    expected = [(by_torch(oracle, y, slice(None)), by_torch(oracle, y, KEEP)) for _, oracle, y in TABLE.values()]
    assert_same(run(everything)(X, [row[2] for row in TABLE.values()]), expected)


def test_under_every_transform():
    check_everything(lambda x: [loss(x, y, mask_for(loss)) for loss, _, y in TABLE.values()], X)


def test_dtypes_and_edges():
    x = np.float32([[1000, -1000, -np.inf]])
    assert_same(losses.cross_entropy(x, [1]), np.float32(2000))
    assert_same(losses.cross_entropy(x, [[0, 1, 0]]), np.float32(2000))
    assert_same(losses.binary_cross_entropy(x[0, :2], [1, 1]), np.float32(500))
    assert_same(losses.mse(np.float32([1, 3]), 1.0, [True, True]), np.float32(2))
    assert losses.mse([3 + 4j], [0]) == 25 and losses.mae(np.uint8([1]), np.uint8([3])) == 2
    assert losses.mse([1.0], [np.nan], [False]) == losses.mse(np.zeros(0), np.zeros(0)) == 0
    assert fg.hessian(losses.huber)(np.zeros(1), 0).tolist() == [[1]]


@pytest.mark.parametrize(
    ("action", "error", "message"),
    [
        (lambda: losses.mse(np.ones((4, 1)), np.ones(4)), ValueError, r"shape \(4, 1\) but the target \(4,\)"),
        (lambda: losses.mae(X, Y, KEEP), ValueError, r"where: expected shape \(5, 3\)"),
        (lambda: losses.mse(X, np.ma.masked_less(Y, 0)), TypeError, "mask would be lost"),
        (lambda: losses.mae(X, Y, Y), TypeError, "where must be boolean"),
        (lambda: losses.huber(X, Y, delta=0), ValueError, "delta must be positive"),
        (lambda: losses.cross_entropy(X, np.zeros(5)), ValueError, "need integer labels"),
        (lambda: losses.cross_entropy(X[:, :1], np.zeros(5, int)), ValueError, "use binary_cross_entropy"),
        (lambda: losses.cross_entropy(X, [0, 1, 2, -1, 0]), ValueError, "label -1 is not one of 3 classes"),
        (lambda: fg.jit(losses.cross_entropy)(X, np.arange(5)), ValueError, "label 3 is not one of 3 classes"),
        (lambda: losses.binary_cross_entropy([0.0], [-1]), ValueError, "not between 0 and 1"),
        (lambda: losses.mse(fg.ComponentArray(a=1, b=2), fg.ComponentArray(b=2, a=1)), ValueError, "different layouts"),
    ],
)
def test_bad_input_is_named(action, error, message):
    with pytest.raises(error, match=message):
        action()


def test_an_infinite_logit_on_the_right_side_costs_nothing():
    logits, target = np.array([np.inf, -np.inf, 0]), np.array([1, 0, 1])
    value, slope = fg.value_and_grad(fg.losses.binary_cross_entropy)(logits, target)
    np.testing.assert_allclose([value, *slope], [np.log(2) / 3, 0, 0, -1 / 6])


def test_a_square_in_half_precision_does_not_overflow():
    assert repr(fg.losses.mse(np.float16([300, 0, 0, 0]), 0)) == repr(np.float16(22_500))


@pytest.mark.oracle
@pytest.mark.parametrize("share", [0.0, 0.2, 1.0])
def test_label_smoothing_follows_pytorch(share):
    import torch

    rng = np.random.default_rng(0)
    logits, where = rng.normal(size=(6, 4)), np.arange(6) != 2
    slope = fg.value_and_grad(lambda x, y, share: fg.losses.cross_entropy(x, y, where, label_smoothing=share))
    for target in (rng.integers(4, size=6), rng.dirichlet(np.ones(4), 6)):
        x = torch.tensor(logits, requires_grad=True)
        value = torch.nn.functional.cross_entropy(x[where], torch.tensor(target[where]), label_smoothing=share)
        value.backward()
        for f in (slope, fg.jit(slope)):
            assert_same(f(logits, target, share), (value.item(), x.grad.numpy()))


def test_label_smoothing_with_a_class_that_is_ruled_out_and_out_of_range():
    def loss(share):
        return fg.losses.cross_entropy(np.array([0.0, -np.inf]), 0, label_smoothing=share)

    for f in (loss, fg.jit(loss)):
        assert (f(0.0), f(0.1)) == (0, np.inf)
        with pytest.raises(ValueError, match=r"label_smoothing must lie between 0 and 1, not 1\.5"):
            f(1.5)
