"""The calls whose replay may differ, and why."""

import re

import numpy as np

from flatgrad import tree

# Results that the libraries leave unspecified or that are no numbers, and NumPy's protocols and internals.
UNSPECIFIED = re.compile(
    r"^numpy\.(empty|ndarray$|random\.|ma\.|rec\.|.*(string|repr|_str|print|format|save|dump|tofile|__array_|lapack_lite))"
)

# The function's name, the kinds of difference, the call, and the reason. The first three are patterns. That for
# the call matches the start of "test_file.py:line way signature".
NUMPY = [
    (r"numpy\.(ndarray\.)?(arg)?partition", "value|derivative", "", "the order within each part is unspecified"),
    (r"numpy\.(ndarray\.)?argsort", "value", "(?!.*(stable|merge))", "the order of equal elements is unspecified"),
    (r"numpy\.\w+", "value", r".*('empty'|where=(?!.*out=[nm]))", "it leaves memory uninitialised"),
    (r".*(floor_?div|divmod|round).*", "derivative", "", "the steps of the staircase are finer than the differences"),
    (r"numpy\.log(2|10)?", "derivative", "test_umath_accuracy", "the slope at a subnormal number overflows"),
    (r"numpy\.linalg\.svd", "derivative", ".*hermitian", "LAPACK changes the vectors' signs beside this matrix"),
    (r"numpy\.poly.*", "shape|dtype", r"\S+ (jvp|first)", "a zero that has a derivative is kept"),
    (r"numpy\.(ndarray\.)?dot", "lost error", ".*out=", "arguments count as C-ordered"),
    (r"numpy\.apply_along_axis", "failure", "test_shape_base.py:25", "a callback from NumPy is not rewritten"),
    (r"numpy\.bincount", "failure", "test_deprecations", "a list of floats as the indices is deprecated"),
    (r"operator\.(mul|concat)", "lost error", "", "a traced number or array does not pass for a sequence's operand"),
    (r"operator\.[gs]etitem", "lost error|other error", r".*\[(\w+),\1,\1\] .*IndexError", "over 64 indices"),
    (r"numpy\.ndarray\.__getitem__", "lost error", ".* nd1e ", "called by name, it takes an empty array of floats"),
    (r"numpy\.einsum", "failure", ".*optimize=.*out=|.*out=.*optimize=", "only with optimize is out cast unsafely"),
]
SCIPY = [
    (r"scipy\.integrate\.(dbl)?quad", "value|dtype", ".* result 1:", "the estimate of the error is that of our rule"),
    (r"scipy\.integrate\.quad", "value", "test_quadpack.py:145 ", "off by 8e-10, within the tolerance of 1.5e-8"),
    (r"scipy\.stats\.multinomial\..*", "derivative", "", "off the simplex SciPy replaces the last probability"),
    (r"scipy\.special\.rel_entr", "derivative", "test_basic.py:4656", "the slope overflows before it meets the step"),
    (r"scipy\.sparse\.dia_matrix", "lost error", "test_sparsetools", "a traced array has the machine's byte order"),
    (r"scipy\.interpolate\.RegularGridInterpolator", "lost error", "test_rgi.py:76", "the solver is not used"),
    (r"scipy\.signal\.tf2ss", "failure", "test_ltisys.py:3(46|57)", "a ragged array of objects is not traced"),
    (
        r"scipy\.special\.(beta|gamma)|scipy\.stats\.(cauchy|dweibull|loglaplace)\..*",
        "derivative",
        "test_(basic.py:1331|distributions.py:(57|7698|10477))",
        "the slope overflows or underflows before it meets the step",
    ),
    (
        r"scipy\.special\.gamma(ln|incc?)|scipy\.stats\.(beta|binom)\..*",
        "derivative",
        "test_(loggamma|gammainc|distributions.py:(45|4918))",
        "at arguments of 1e10 and more the differences are no oracle",
    ),
    (r"scipy\.spatial\.c?KDTree\.query", "derivative", "test_kdtree.py:2", "several neighbours are equally far"),
    (
        r"scipy\.sparse\.linalg\.(cg|gmres|bicgstab)",
        "value|derivative",
        "test_iterative",
        "an iteration stops within its tolerance, and the derivative is the solution's",
    ),
    (
        r"scipy\.interpolate\.(interpn|RegularGridInterpolator.*)",
        "value",
        "test_rgi",
        "SciPy solves for a spline only to 1e-5",
    ),
    (r"scipy\.interpolate\.splev", "value", "test_fitpack.py:280", "far outside the knots the terms cancel"),
    (r"scipy\.optimize\.nnls", "value", "test_nnls", "a residual of 0 comes out as rounding"),
    (
        r"scipy\.linalg\.solve_(sylvester|continuous_lyapunov)",
        "value",
        "test_solvers.py:(859|132)",
        "for a real a and a complex partner, SciPy's result does not solve the equation",
    ),
    (
        r"scipy\.linalg\.inv",
        "derivative",
        "test_basic.py:1721",
        "SciPy hands back the entries that it was told are zero",
    ),
    (r"scipy\.linalg\.(lu|logm)", "dtype", "", "SciPy changes the dtype for a 1 x 1 or a zero matrix"),
    (r"scipy\.stats\.gaussian_kde\..*", "dtype", "", "long doubles are not traced"),
    (r"scipy\.sparse\.\w+\.(getnnz|__pow__)", "value", "", "which zeros are stored cannot depend on values"),
    (r"scipy\.sparse\.block_diag", "lost error", "test_construct.py:759", "SciPy fails on a block that is a flat list"),
    (r"scipy\.sparse\.diags_array", "shape", "test_graph_laplacian", "the replay reads SciPy's DOK array as a dict"),
    (r"scipy\.sparse\.dok_matrix\.toarray", "failure", "test_base.py:3201", "the replay has made floats of indices"),
    (r"scipy\.sparse\.rand", "value", "test_construct.py:822", "it seeds a new generator from the system"),
    (r"scipy\.integrate\.odeint", "lost error", "test_integrate.py:(78|815)", "Dfun is not called"),
    (
        r"scipy\.integrate\.solve_ivp",
        "shape|value|derivative",
        r"test_ivp.py:(1(67|108|148|261) .* result 0|12(14|34) .* result 1):",
        "our solvers take other steps, and agree within the tolerances",
    ),
    (r"scipy\.linalg\.eig", "value", "test_decomp.py:431 .* result 1:", "an eigenvector's sign is unspecified"),
    (
        r"scipy\.signal\.detrend",
        "value",
        r"test_signaltools.py:46\d\d integers",
        "a residual of 0 comes out as rounding",
    ),
    (r"scipy\.stats\.describe", "failure", "test_stats.py:6252", "np.ma.power needs a 0-d array from np.where"),
    (r"scipy\.special\.expm1", "value", "test_basic.py:2[78]", "at complex infinities it is NumPy's expm1"),
    (r"scipy\.stats\.poisson_binom\..*", "shape|failure", "test_discrete_basic", "SciPy's pickle of it is incomplete"),
    (
        r"scipy\.stats\.powerlaw\.fit",
        "derivative",
        "test_distributions.py:296",
        "SciPy replaces a loc of 0 by a constant",
    ),
]


def _is_ordinary(x: object) -> bool:
    if isinstance(x, np.ndarray):
        return type(x) is np.ndarray and x.dtype.isnative and x.dtype != object
    return callable(x) or "test" not in type(x).__module__.replace("__main__", "test")


def reason(record, way, outcome) -> str | None:
    for name, kind, call, why in NUMPY + SCIPY:
        is_listed = re.fullmatch(name, record.name) and re.fullmatch(kind, outcome.kind)
        if is_listed and re.match(call, f"{record.place} {way} {record.signature} {outcome.detail}"):
            return why
    is_numpys = not record.name.startswith("scipy.") and outcome.kind not in ("hang", "crash")
    if is_numpys and not all(map(_is_ordinary, tree.leaves(tuple(record.load())))):
        return "subclasses, other classes of the test's own, objects and swapped bytes are read as plain numbers"
    return None
