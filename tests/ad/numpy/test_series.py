import numpy as np
import pandas as pd
import pytest
from oracles import assert_same, check_derivatives
from ways import falls_back

import flatgrad as fg

y = pd.Series([1.0, 2, 3, 4], index=[3, 2, 1, 0])
gaps = pd.Series([1.0, np.nan, 3, 5], index=y.index)
table = pd.DataFrame(np.arange(8.0).reshape(4, 2), index=y.index)
w = np.arange(4.0)


def in_place(w):
    residual = w - y
    residual *= w
    return residual.var()


def like_pandas(w):
    return [
        (w - y * y).std(),
        np.std(y * y - w),
        np.mean(np.subtract(y, w) ** 2),
        np.exp(w[1] * y / 8).sum(),
        (w - gaps).mean(),
        (w * y)[0],
        ((w * y)[1:] + 1).max(),
        np.linalg.norm(w - y),
        (w + y) @ (w - y),
        np.dot(table, w[:2]) @ w,
        y @ w,
        np.sum((w + y).to_numpy() * w),
        in_place(w),
    ]


def test_a_series_keeps_its_arithmetic():
    assert np.isclose(like_pandas(w)[0], 5.2915026)
    check_derivatives(like_pandas, (w,))
    found, vector = fg.jit(lambda w: (like_pandas(w), w - y))(w)
    assert_same(found, like_pandas(w))
    assert vector.tolist() == [-1, -1, -1, -1]


@pytest.mark.parametrize(
    "f",
    [
        lambda w: (w * y + y.sort_index()).sum(),
        lambda w: (w[:2] - table).std().sum(),
        lambda w: (table * w[0]).std().sum(),
        lambda w: (w * y).diff().sum(),
        lambda w: np.cumsum(w * gaps).sum(),
    ],
)
def test_the_rest_has_no_derivative_and_is_not_compiled(f):
    message = r"test_series.py:\d+ .*\.to_numpy\(\)"
    with pytest.raises(fg.TraceError, match=message):
        fg.grad(f)(w)
    falls_back(f, w, match=message)


def test_labels_cannot_be_traced():
    message = r"passes a Series.*\.to_numpy\(\)"
    for transform in (fg.grad, fg.vmap):
        with pytest.raises(fg.TraceError, match=message):
            transform(np.sum)(y)
    falls_back(np.sum, y, match=message)
