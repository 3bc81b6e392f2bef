"""A matrix product as C on the CPU: which way to vectorise it, in which tiles, or whether to leave it to BLAS."""

from typing import NamedTuple

from flatgrad.ad.compiler.kernels.program import ProductStep, View
from flatgrad.ad.compiler.render.text import Source, braced, c_type

BLAS_FROM = 2**31  # multiplications per matrix. Below, our own threads do as well, and share other steps out too
BLAS_TOO = 2**22  # the same in a program that already runs BLAS's threads
_PANEL_BYTES = 16_384  # a panel of b stays in the first cache
THIN = 16  # rows of a up to which a product costs about as much as reading b
_CACHED = 2**23  # bytes
_LONGEST_DOT = 8192  # a longer dot product is summed in stretches, which bounds its rounding error


class Matrices(NamedTuple):
    """The sizes and strides of ``c = a @ b``, and the names of the three pointers."""

    m: int
    n: int
    k: int
    a: str
    am: int
    ak: int
    b: str
    bk: int
    bn: int
    cm: int
    cn: int

    @classmethod
    def of(cls, product: ProductStep) -> "Matrices":
        def strides(view: View) -> list[int]:
            return [stride if n > 1 else 1 for n, stride in zip(view.shape[-2:], view.strides[-2:], strict=True)]

        (am, ak), (bk, bn), (cm, cn) = map(strides, (product.a, product.b, product.c))
        m, n = product.c.shape[-2:]
        return cls(m, n, product.a.shape[-1], "a", am, ak, "b", bk, bn, cm, cn)

    def transposed(self) -> "Matrices":
        """The same product, as ``c.T = b.T @ a.T``."""
        m, n, k, a, am, ak, b, bk, bn, cm, cn = self
        return Matrices(n, m, k, b, bn, bk, a, ak, am, cn, cm)


def _blas_form(rows: int, columns: int, row_stride: int, column_stride: int) -> tuple[str, int] | None:
    """Whether BLAS must transpose a matrix, and its leading dimension; None if it cannot read it."""
    if column_stride == 1 and (rows == 1 or columns <= row_stride < 2**31):
        return "N", max(row_stride, columns)
    if row_stride == 1 and (columns == 1 or rows <= column_stride < 2**31):
        return "T", max(column_stride, rows)
    return None


def blas_call(product: ProductStep) -> tuple[Matrices, list[tuple[str, int]]] | None:
    """The orientation in which BLAS can run this product, and the forms of a, b and c."""
    direct = Matrices.of(product)
    for p in (direct, direct.transposed()):
        forms = [_blas_form(p.m, p.k, p.am, p.ak), _blas_form(p.k, p.n, p.bk, p.bn), _blas_form(p.m, p.n, p.cm, p.cn)]
        if all(forms) and forms[2] and forms[2][0] == "N" and max(p.m, p.n, p.k) < 2**31:
            return p, [form for form in forms if form]
    return None


def wants_blas(product: ProductStep, least: int) -> bool:
    """Whether to call BLAS. Not for a thin product of a large matrix, which BLAS would first pack."""
    p, itemsize = Matrices.of(product), product.c.dtype.itemsize
    if least == BLAS_FROM and (_streams(p, itemsize) or _streams(p.transposed(), itemsize)):
        return False
    return p.m * p.n * p.k >= least and blas_call(product) is not None


def by_blas(product: ProductStep, source: Source) -> list[str]:
    found = blas_call(product)
    assert found is not None
    p, ((a_form, lda), (b_form, ldb), (_, ldc)) = found
    name = f"fg_gemm_{source.include('blas.h', product.c.dtype)}"
    sizes = f"'{a_form}', '{b_form}', {p.m}, {p.n}, {p.k}"
    return [f"{name}(context, {sizes}, {p.a}, {lda}, {p.b}, {ldb}, c, {ldc}, {int(product.add)});"]


def in_registers(product: ProductStep, source: Source, vector_bytes: int) -> list[str]:
    """The statements for one matrix of the stack, in the form that is estimated to take the fewest cycles."""
    direct, lanes = Matrices.of(product), vector_bytes // product.c.dtype.itemsize
    panels = min(direct, direct.transposed(), key=lambda p: _panel_cycles(p, lanes))
    dots = min(direct, direct.transposed(), key=lambda p: (_dot_cycles(p, lanes), p.n))  # b is read again and again
    if direct.ak == direct.bk == 1 and _dot_cycles(dots, lanes) < _panel_cycles(panels, lanes):
        return _dots(dots, product, source, lanes)
    return _panels(panels, product, source, lanes)


def _panel_cycles(p: Matrices, lanes: int) -> float:
    vectors = p.n // lanes + (p.n % lanes).bit_count()
    return p.m * p.k * vectors * (0.6 if vectors > 1 else 0.8) + (p.bn != 1) * p.k * p.n + (p.cn != 1) * p.m * p.n


def _dot_cycles(p: Matrices, lanes: int) -> float:
    lanes = min(lanes, 1 << p.k.bit_length() - 1)
    return p.m * p.n * (p.k // lanes * (0.7 if p.m % 4 == 0 else 1) + p.k % lanes + 2.5)


def _stretches(k: int, most: int, add: bool) -> list[tuple[str, int, str]]:
    """Split the sum over k. For each part: the loop that gives its start p, its length, and whether it adds to c."""
    if k <= most:
        return [("for (i64 p = 0; p < 1; p++)", k, str(int(add)))]
    parts = [(f"for (i64 p = 0; p < {k - k % most}; p += {most})", most, "1" if add else "p > 0")]
    return parts + ([(f"for (i64 p = {k - k % most}; p < {k}; p += {k})", k % most, "1")] if k % most else [])


def _dots(p: Matrices, product: ProductStep, source: Source, lanes: int) -> list[str]:
    lanes = min(lanes, 1 << p.k.bit_length() - 1)
    name, lines = f"fg_dots_{source.include('product.h', product.c.dtype, lanes)}", []
    most = 4 if p.m >= 4 else p.m
    for first, count, rows in ((0, p.m - p.m % most, most), (p.m - p.m % most, p.m % most, p.m % most)):
        for loop, k, add in _stretches(p.k, _LONGEST_DOT, product.add) if count else ():
            ways = 4 // rows if k >= 16 * lanes else 1
            a, c = f"{p.a} + {first * p.am} + p, {p.am}", f"c + {first * p.cm}, {p.cm}, {p.cn}"
            lines += [f"{loop} {name}({rows}, {ways}, {count}, {p.n}, {k}, {a}, {p.b} + p, {p.bn}, {c}, {add});"]
    return lines


def _strips(p: Matrices, lanes: int) -> list[tuple[int, int, int]]:
    """Cover the columns with panels: (lanes, vectors per panel, panels), from the widest down."""
    vectors = p.n // lanes
    width = {1: 8, 2: 4, 3: 3}.get(p.m, 3 if vectors == 3 else 2)
    strips = [(lanes, width, vectors // width), (lanes, vectors % width, 1)]
    strips += [(1 << bit, 1, p.n % lanes >> bit & 1) for bit in reversed(range(lanes.bit_length()))]
    return [strip for strip in strips if all(strip)]


def _streams(p: Matrices, itemsize: int) -> bool:
    """Whether the product is bound by reading b from memory, which is fast only along a few long rows at once."""
    return p.m <= THIN and p.bn == 1 and p.n * itemsize >= 512 and p.k * abs(p.bk) * itemsize > _CACHED


def _panels(p: Matrices, product: ProductStep, source: Source, widest: int) -> list[str]:
    lines, column, dtype = [], 0, product.c.dtype
    sums = 24 if widest * dtype.itemsize == 64 else 12  # AVX-512 has 32 registers, and the others 16
    for lanes, width, count in _strips(p, widest):
        name = f"fg_panels_{source.include('product.h', dtype, lanes)}"
        rows = min(p.m, 8, sums // width)
        if p.m % rows and p.m <= 64 and p.m * p.n * p.k <= 2**20:  # one shape of tile compiles sooner than two
            rows = next((r for r in range(rows, 0, -1) if p.m % r == 0 and r * width >= 8), rows)
        depth = min(_PANEL_BYTES // (lanes * width * dtype.itemsize), 512)
        if _streams(p, dtype.itemsize):
            depth = 8 if p.m < 4 else 16
        is_far = p.m > 4 * rows and min(p.k, depth) * abs(p.bk) * dtype.itemsize > 2 * _PANEL_BYTES
        pack = p.bn != 1 or is_far
        for loop, k, add in _stretches(p.k, depth, product.add):
            ways = next(w for w in (4, 2, 1) if k % w == 0 and (w == 1 or (w * rows * width <= 8 and k >= 3 * w)))
            tile = f"{rows}, {width}, {ways}, {'packed' if pack else 0}, {p.m}, {k}, {count}"
            a, b = f"{p.a} + p * {p.ak}, {p.am}, {p.ak}", f"{p.b} + p * {p.bk} + {column * p.bn}, {p.bk}, {p.bn}"
            allocation = [f"_Alignas(64) {c_type(dtype)} packed[{k * lanes * width}];"] if pack else []
            lines += braced(
                loop, [*allocation, f"{name}({tile}, {a}, {b}, c + {column * p.cn}, {p.cm}, {p.cn}, {add});"]
            )
        column += lanes * width * count
    return lines


def in_shared_code(product: ProductStep, source: Source, vector_bytes: int) -> list[str]:
    """As ``in_registers``, by a few functions that serve every shape. Slower to run, but quick to compile."""
    direct, dtype, t = Matrices.of(product), product.c.dtype, c_type(product.c.dtype)
    p = min(direct, direct.transposed(), key=lambda p: _panel_cycles(p, vector_bytes // dtype.itemsize))
    parameters = f"i64 tiles, i64 k, i64 count, const {t} *a, i64 am, i64 ak, const {t} *b, i64 bk, i64 bn, {t} *c"
    lines, column = [], 0
    for lanes, width, count in _strips(p._replace(m=max(p.m, 4)), vector_bytes // dtype.itemsize):
        name, depth = f"fg_panels_{source.include('product.h', dtype, lanes)}", 128
        for first, rows, tiles in [part for part in ((0, 4, p.m // 4), (p.m - p.m % 4, 1, p.m % 4)) if part[2]]:
            body = [
                f"_Alignas(64) {t} packed[{depth * lanes * width}];",
                f"{name}({rows}, {width}, 1, bn == 1 ? 0 : packed, {rows} * tiles, k, count,",
                "  a, am, ak, b, bk, bn, c, cm, cn, add);",
            ]
            shared = source.function("FG_PRODUCT void", "panels", [parameters, "i64 cm, i64 cn, int add"], body)
            for loop, k, add in _stretches(p.k, depth, product.add):
                a = f"{p.a} + {first * p.am} + p * {p.ak}, {p.am}, {p.ak}"
                b = f"{p.b} + p * {p.bk} + {column * p.bn}, {p.bk}, {p.bn}"
                c = f"c + {first * p.cm + column * p.cn}, {p.cm}, {p.cn}"
                lines.append(f"{loop} {shared}({tiles}, {k}, {count}, {a}, {b}, {c}, {add});")
        column += lanes * width * count
    return lines


def one_element(product: ProductStep) -> list[str]:
    """Row i and column j of the result, for a thread of a GPU."""
    p = Matrices.of(product)
    out, fma = f"c[i * {p.cm} + j * {p.cn}]", "fmaf" if product.c.dtype.itemsize == 4 else "fma"
    return [
        f"{c_type(product.c.dtype)} sum = 0;",
        f"for (i64 p = 0; p < {p.k}; p++) sum = {fma}(a[i * {p.am} + p * {p.ak}], b[p * {p.bk} + j * {p.bn}], sum);",
        f"{out} {'+=' if product.add else '='} sum;",
    ]
