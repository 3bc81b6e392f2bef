"""Uses of pandas, as functions of four numbers. pandas itself, on plain numbers, is the oracle."""

import copy
import math

import numpy as np
import pandas as pd
from scipy import special, stats

y = pd.Series([1.0, 2, 3, 4], index=[3, 2, 1, 0], name="y")
gaps = pd.Series([1.0, np.nan, 3, 5], index=y.index, name="gaps")
other = pd.Series([2.0, 7, 1], index=[0, 1, 9], name="y")
twice = pd.Series([1.0, 2, 3, 4], index=list("abab"))
days = pd.Series([1.0, 2, np.nan, 4], pd.to_datetime(["2020-01-01", "2020-01-02", "2020-01-05", "2020-01-06"]))
table = pd.DataFrame({"a": [1.0, 2, np.nan, 4], "b": [0.5, -1, 2, 3], "n": [1, 2, 2, 1]}, index=y.index)
sites = table.assign(site=["p", "q", None, "p"])


def s(w):
    return gaps * w


def df(w):
    return table.assign(a=table["a"] * w, c=w**2)


def mixed(w):
    return sites.assign(a=table["a"] * w, c=w**2)


def written(make, key, value, through=None):
    made = make.copy()
    (getattr(made, through) if through else made)[key] = value
    return made


def in_place(w):
    total, frame = y.copy(), table.copy()
    same = total
    total += w
    total *= other
    frame["a"] -= w[0]
    frame.b = frame.b * w
    frame.loc[2, "b"] /= w[1]
    frame.insert(0, "first", w[2])
    del frame["n"]
    return same, frame


def copies_are_apart(w):
    first, array = s(w), w.copy()
    frame = pd.DataFrame({"u": first})
    frame["v"] = array
    second = first.copy()
    first.iloc[0], array[1] = 9.0, 8.0
    frame.loc[0, "u"] = w[0]
    return first, second, frame, copy.deepcopy(second)


def filled_row_by_row(w):
    frame = table.assign(level=0.0)
    for k in range(1, len(frame)):
        frame.loc[frame.index[k], "level"] = frame["level"].iloc[k - 1] * w[0] + frame["b"].iloc[k]
    return frame


def from_a_filled_array(w):
    out = np.zeros(4)
    out[1:] = s(w).fillna(0)[:3]
    return pd.Series(out, y.index) + pd.DataFrame({"u": out}, y.index).u


def into_an_array(w):
    plain, traced = np.ones(4), w.copy()
    plain += s(w)
    traced *= y
    return plain, traced


def made_empty(w):
    frame, numbers = pd.DataFrame(), pd.Series(dtype=float)
    frame["a"], numbers["first"], numbers["second"] = y * w, w[0], w[1]
    return frame, numbers


class Doubling(pd.Series):
    @property
    def _constructor(self):
        return Doubling

    def twice(self):
        return self * 2


def a_subclass(w):
    return (Doubling([1.0, 2, 3, 4]) * w).twice().sum()


def renamed(w):
    made, frame = s(w), df(w)
    made.name, made.index, frame.columns = "z", list("abcd"), list("pqrs")
    frame.pop("q")
    return made, frame


def questions(w):
    made, frame = s(w), df(w)
    return str(
        [
            (isinstance(made, pd.Series), isinstance(made, np.ndarray), type(frame), made.dtype, frame.dtypes.tolist()),
            (made.shape, frame.ndim, len(frame), made.size, frame.empty, np.shape(made), 3 in made, "c" in frame),
            (pd.api.types.is_float_dtype(made), hasattr(made, "index"), hasattr(made, "nothing"), np.isscalar(made)),
            (made.values.dtype, isinstance(made.values, np.ndarray), list(frame), (made > 1).dtype),
        ]
    )


def errors(w):
    found = []
    for attempt in (
        lambda: s(w)[17],
        lambda: df(w)["z"],
        lambda: s(w) + w[:2],
        lambda: bool(s(w)),
        lambda: s(w).iloc[9],
    ):
        try:
            attempt()
        except (KeyError, ValueError, IndexError) as error:
            found.append(type(error).__name__)
    return " ".join(found)


# jit needs no guard for these.
TRACED = {
    "arithmetic": lambda w: (w - y * y, y / w, 2 ** s(w), -s(w), abs(s(w)) % 0.7, s(w) // 0.37, w[0] * y, y - w[1]),
    "alignment": lambda w: (s(w) + other, other * s(w), s(w) - y.sort_index(), twice * w + twice[:3]),
    "integers": lambda w: (table["n"] * w[0], (s(w) > 1).astype(int) + table["n"], (s(w) > 1) * y, (s(w) > 1).sum()),
    "single precision": lambda w: (y.astype("f4") * w[0], (y * w).astype("f4").shift().cumsum().where(y > 2, 0.5)),
    "frames": lambda w: (table * w[0], w[:3] - table, table * np.outer(w, w[:3]), df(w) + table, table / df(w), -df(w)),
    "frames and series": lambda w: (table * pd.Series(w[:2], ["b", "z"]), df(w) - df(w).mean(), df(w) * table.sum()),
    "methods of arithmetic": lambda w: (table.mul(s(w), axis=0), table.sub(w, axis="index"), y.rdiv(w[0]), s(w).gt(y)),
    "comparisons": lambda w: (s(w) > 1, (s(w) <= y) & ~(y > w[0] * 4), df(w) != 1, s(w).between(w[0], 2), y == w[0]),
    "ufuncs": lambda w: (np.exp(s(w)), np.maximum(w, gaps), np.hypot(s(w), other), special.erf(s(w)), np.fmin(y, w[0])),
    "ufuncs of frames": lambda w: (np.sin(df(w)), np.maximum(table, w[0]), np.add(df(w), table), np.isnan(df(w))),
    "built-ins": lambda w: (abs(s(w)), divmod(y * w, 0.37), pow(s(w), 2), np.minimum(1, df(w)), pd.to_numeric(s(w))),
    "a value for each label": lambda w: (table["n"].map({1: w[0], 2: w[1]}), table["n"].map(pd.Series(w))),
    "bounds that cross": lambda w: (s(w).clip(y / 2, y / 3), s(w).clip(lower=np.nan), table["n"].clip(upper=w[3])),
    "an integer column that is kept": lambda w: df(w).mask(df(w).isna(), df(w).mean(), axis=1),
    "an index": lambda w: np.exp(-w[0] * y.index).max(),
    "products": lambda w: (y @ w, (w + y) @ (w * y).sort_index(), table[["b", "n"]] @ w[:2], (y * w).dot(table[["b"]])),
    "reductions": lambda w: [getattr(s(w), k)() for k in ("sum", "prod", "mean", "var", "std", "sem", "min", "max")],
    "options of reductions": lambda w: (s(w).sum(skipna=False), s(w).sum(min_count=4), s(w).std(ddof=0), s(w).median()),
    "nothing to reduce": lambda w: [
        getattr(x, k)() for x in (s(w)[:0], s(w)[1:2]) for k in ("sum", "mean", "max", "std")
    ],
    "truth": lambda w: ((s(w) > 2).any(), (s(w) > 2).all(), (df(w) > 0).all(), (df(w) > 2).any(axis=1), s(w).all()),
    "reductions of frames": lambda w: (df(w).sum(), df(w).std(), df(w).min(), mixed(w).mean(numeric_only=True)),
    "across columns": lambda w: (df(w).sum(axis=1), df(w).var(axis=1), df(w).max(axis=None), df(w).cumsum(axis=1)),
    "by NumPy": lambda w: (np.sum(s(w)), np.std(s(w)), np.max(s(w)), np.mean(df(w)), np.cumsum(s(w)), np.sum(df(w), 0)),
    "as arrays": lambda w: (np.where(s(w) > 1, s(w), 0), np.linalg.norm(w - y), np.nansum(s(w)), np.diff(s(w))),
    "conversions": lambda w: (
        np.asarray(s(w)),
        s(w).values,
        df(w).to_numpy(),
        np.array([s(w), y]),
        np.stack([s(w), y]),
    ),
    "to NumPy and SciPy": lambda w: (
        np.dot(table.fillna(0), w[:3]),
        stats.norm.logpdf(y, w * y),
        np.interp(w[0], y[:2] - 1, y[:2] * w[1]),
    ),
    "accumulations": lambda w: (
        s(w).cumsum(),
        s(w).cumprod(),
        s(w).cummax(),
        df(w).cummin(),
        s(w).cumsum(skipna=False),
    ),
    "shifts": lambda w: (s(w).shift(), s(w).shift(-2, fill_value=w[0]), y.shift(fill_value=w[0]), df(w).shift(9)),
    "differences": lambda w: (s(w).diff(), df(w).diff(-1), (days * w).shift(freq="D")),
    "where": lambda w: (s(w).where(s(w) >= 1, 0), s(w).mask(y > 2), y.where(w > 0.5, s(w)), y.mask(s(w) > 1, w[0])),
    "where, aligned": lambda w: (s(w).where(other > 1, other), s(w).mask(other > 3), s(w).where(lambda x: x > 1, w)),
    "where in frames": lambda w: (
        df(w)[["a", "c"]].where(df(w) > 1, w[0]),
        df(w).mask(y > 2, 0),
        table.where(y > 2, y * w, axis=0),
    ),
    "missing values": lambda w: (
        s(w).isna(),
        df(w).notna(),
        pd.isna(s(w)),
        pd.isnull(w[0]),
        s(w).fillna(0),
        gaps.fillna(w[0]),
    ),
    "filling": lambda w: (s(w).fillna(y * w), mixed(w).fillna({"a": w[1], "site": "r"}), df(w).fillna(df(w).mean())),
    "clip": lambda w: (s(w).clip(0.5, 2), gaps.clip(upper=w[0] * 9), y.clip(lower=s(w) * 2), np.clip(s(w), 2, 0.5)),
    "clip in frames": lambda w: (df(w).clip(lower=0.4), df(w)[["a", "c"]].clip(upper=y / 3, axis=0)),
    "round": lambda w: (s(w + 0.012).round(1), df(w + 0.012).round(1), np.round(s(w + 0.012)), df(w).abs()),
    "covariance": lambda w: (s(w).cov(y.sort_index()), y.corr(s(w))),
    "selection": lambda w: (s(w)[0], s(w)[1:], s(w)[[0, 3]], s(w)[y > 2], s(w).loc[2:0], s(w).iloc[-1], s(w).at[1]),
    "selection in frames": lambda w: (df(w).c, df(w)[["c", "n"]], df(w).loc[0], df(w).iloc[1:, ::2], df(w).iat[0, 0]),
    "rows with text": lambda w: (mixed(w).iloc[0]["c"], mixed(w).loc[0].a, mixed(w)["site"].str.upper()),
    "more labels": lambda w: (
        s(w).rename("z").to_frame(),
        s(w).head(2),
        df(w).drop(0),
        s(w).align(other),
        s(w).repeat(2),
    ),
    "dtypes": lambda w: (mixed(w).select_dtypes(float), mixed(w).select_dtypes("number"), s(w).astype(float)),
    "joins": lambda w: (
        pd.concat([s(w), other]),
        pd.concat({"u": s(w), "v": other}, axis=1),
        pd.concat([df(w), table]),
    ),
    "merges": lambda w: (df(w).join(other), df(w).merge(pd.DataFrame({"n": [2, 5], "k": w[:2]}), on="n", how="outer")),
    "reshaping": lambda w: (
        df(w).melt("n"),
        df(w).set_index(["n", "b"]).c.unstack(),
        df(w).pivot(columns="n", values="c"),
    ),
    "construction": lambda w: (pd.Series(w, y.index, name="w"), pd.Series(w[0], y.index), pd.Series([w[0], 1, None])),
    "of dicts": lambda w: (pd.Series({"k": w[0], "m": 2.0}), pd.DataFrame({"u": s(w), "v": other, "k": w[0]})),
    "of rows": lambda w: (
        pd.DataFrame(np.outer(w, w), y.index, list("abcd")),
        pd.DataFrame([w, w**2]),
        pd.DataFrame(w),
    ),
    "iteration of rows": lambda w: ([r.c * r.n for r in df(w).itertuples()], [r["c"] for _, r in mixed(w).iterrows()]),
    "callbacks of frames": lambda w: (sites.apply(lambda r: r.b * w[0], axis=1), df(w).apply(lambda c: c / c.std())),
    "by name": lambda w: (s(w).agg(["sum", "std"]), df(w).agg("mean"), df(w).groupby("n").agg(top=("c", "max"))),
    "rolling": lambda w: (s(w).rolling(2).sum(), s(w).rolling(3, 1, center=True).mean(), df(w).rolling(3, 2).std()),
    "other windows": lambda w: ((days * w).rolling("3D").sum(), s(w).expanding().mean(), df(w).rolling(2)["c"].max()),
    "more windows": lambda w: (
        s(w).expanding(2).var(),
        s(w).rolling(2, 0, closed="left").sum(),
        s(w).rolling(2, step=2).min(),
    ),
    "groups": lambda w: [getattr(df(w).groupby("n"), k)() for k in ("sum", "mean", "std", "max", "prod", "cumsum")],
    "groups by text": lambda w: (
        mixed(w).groupby("site").c.mean(),
        mixed(w).groupby("site").c.cumsum(),
        s(w).groupby(y > 2).sum(),
    ),
    "within groups": lambda w: (
        df(w).groupby("n").a.transform("mean"),
        df(w).groupby("n").c.shift(),
        df(w).groupby("n").c.diff(),
    ),
    "each group": lambda w: (
        [part.c.sum() for _, part in df(w).groupby("n")],
        df(w).groupby("n").c.apply(lambda c: c.std()),
    ),
    "functions of groups": lambda w: (
        df(w).groupby("n").c.transform(lambda c: c - c.mean()),
        y.groupby(y > 2).agg(lambda c: c.sum() * w[0]),
    ),
    "resampling": lambda w: ((days * w).resample("2D").sum(), (days * w).resample("2D").mean(), (days * w).asfreq("D")),
    "new columns": lambda w: [
        written(table, k, v) for k, v in [("a", w), ("z", w[0]), ("z", other * w[0]), ("n", list(w))]
    ],
    "several columns": lambda w: (
        written(table, ["a", "z"], np.outer(w, w[:2])),
        written(table, ["a", "b"], df(w)[["c", "a"]]),
    ),
    "writes": lambda w: (
        written(y, 0, w[0]),
        written(y, slice(1, 3), w[:2], "iloc"),
        written(s(w), y > 2, 0),
        written(y, 9, w[0], "loc"),
    ),
    "writes to frames": lambda w: (
        written(sites, (2, "a"), w[0], "at"),
        written(table, (y > 2, ["a", "b"]), w[0], "loc"),
    ),
    "writes of parts": lambda w: (
        written(table, (y > 2, "b"), s(w), "loc"),
        written(table, (slice(2), slice(2)), np.outer(w[:2], w[2:]), "iloc"),
    ),
    "traced masks": lambda w: (
        written(s(w), s(w) > 1, 0),
        written(y, w > 0.5, w[0]),
        written(df(w), (s(w) > 1, "b"), s(w), "loc"),
    ),
    "masks of frames": lambda w: (written(df(w)[["a", "c"]], df(w)[["a", "c"]] > 1, 0), df(w)[["c"]][df(w)[["c"]] > 1]),
}
TRACED |= {f.__name__: f for f in (in_place, copies_are_apart, filled_row_by_row, from_a_filled_array, into_an_array)}
TRACED |= {f.__name__: f for f in (a_subclass, renamed, questions, errors)}

# pandas needs to know a mask, an order or where values are missing, so jit specialises on that.
SPECIALISED = {
    "labels": lambda w: (
        s(w).reindex([0, 7, 3]),
        s(w).sort_index(),
        df(w).reset_index(),
        df(w).set_index("n"),
        df(w).T,
    ),
    "of records": lambda w: (
        pd.DataFrame([{"u": w[0], "t": "p"}, {"t": "q"}]),
        pd.DataFrame([s(w), y]),
        pd.Series(w, dtype="f4"),
    ),
    "iteration": lambda w: (
        list(s(w)),
        sum(y * w),
        max(y * w),
        dict(s(w).items()),
        s(w).tolist(),
        df(w).to_dict("list"),
    ),
    "callbacks": lambda w: (s(w).apply(lambda v: v if v > 1 else -v), y.map(lambda v: v * w[0]), s(w).pipe(np.exp)),
    "callbacks of rows": lambda w: (mixed(w).apply(lambda r: r.b * r.c, axis=1), df(w).assign(d=lambda t: t.c.shift())),
    "enlargement": lambda w: (written(table[["a", "b"]], 7, w[:2], "loc"), written(table, (0, "z"), w[0], "loc")),
    "made empty": made_empty,
    "filling across columns": lambda w: (df(w).ffill(axis=1), df(w).count(axis=1), df(w).quantile(0.3, axis=1)),
    "a condition on text": lambda w: sites["site"].where(y * w > 1, "z").to_frame(),
    "stack": lambda w: df(w).stack(),
    "library functions as callbacks": lambda w: (s(w).map(math.exp), df(w).apply(np.sum), s(w).apply(np.sqrt)),
    "rows by a mask": lambda w: (s(w)[s(w) > 1], y[w > 0.5], df(w).loc[s(w) > 1, "c"], y.groupby(s(w) > 1).sum()),
    "without missing values": lambda w: (
        s(w).dropna(),
        df(w).dropna(),
        s(w).count(),
        df(w).count(),
        s(w).ffill(),
        df(w).bfill(),
    ),
    "around missing values": lambda w: (s(w).interpolate(), (days * w).interpolate("time"), s(w).combine_first(y * w)),
    "with a fill value": lambda w: (
        s(w).add(other, fill_value=0),
        df(w).mul(table, fill_value=1),
        (y * w).pct_change(),
    ),
    "order": lambda w: (s(w).sort_values(), df(w).sort_values("c", ascending=False), s(w).idxmax(), s(w).argmin()),
    "quantiles": lambda w: (s(w).quantile(0.3), df(w).quantile([0.2, 0.9]), df(w).median()),
    "ends of groups": lambda w: (df(w).groupby("n").first(), df(w).groupby("n").a.last(), df(w).groupby("n").count()),
    "a part under a mask": lambda w: written(y, w > 0.5, s(w)[w > 0.5] * 2),
}

REFUSED = {
    "Series.rank": lambda w: s(w).rank(),
    "Series.ewm": lambda w: s(w).ewm(2).mean(),
    "Rolling.median": lambda w: s(w).rolling(2).median(),
    "DataFrame.describe": lambda w: df(w).describe(),
    "DataFrame.set_index": lambda w: df(w).set_index("c"),
    "DataFrame.merge": lambda w: df(w).merge(df(w), on="c"),
    "GroupBy.sum": lambda w: df(w).groupby("c").sum(),
    "Series.replace": lambda w: y.replace(1.0, w[0]),
    "Series.array": lambda w: s(w).array,
    "Series.astype": lambda w: s(w).astype(str),
    "Series.agg": lambda w: s(w).agg("skew"),
    "Series.dropna": lambda w: mixed(w).iloc[0].dropna(),
    "pandas.cut": lambda w: pd.cut(w, 2),
    "np.flip": lambda w: np.flip(s(w)),
    "a subscript": lambda w: y[y * w],
}
