"""The rows for NumPy, SciPy, pandas and Matplotlib.

BLAS and LAPACK have none, since some of their wrappers overwrite arguments without a flag.
"""

import inspect
import sys
from typing import Any

import numpy as np

from flatgrad.ad.python.effects.rules import (
    IN_PLACE,
    KEEPS,
    MUTATES,
    OPERATORS,
    PURE,
    READS,
    WRITES,
    Effects,
    Given,
    Row,
    Rows,
    Step,
    World,
    drawing,
    filling,
    is_global_generator,
    is_on,
    pick,
    streaming,
    writing,
)


def _centring(effects: Effects, given: Given) -> Effects:
    """SciPy 1.16's ``lombscargle`` centres its data, and scales its weights, in place."""
    if not sys.modules["scipy"].__version__.startswith("1.16."):
        return effects
    return effects.plus(pick(given, "y weights" if is_on(given.get("precenter")) else "weights"))


def derived(*steps: Step, ignores: str = "", parameters: str | None = None) -> Row:
    return Row(steps, derived=True, ignores=ignores, parameters=parameters)


DERIVED = derived()
MASKED = derived()  # distinguished from DERIVED by identity


def unmasked(function: Any) -> object:
    """The NumPy function to which a ``numpy.ma`` function forwards its ``*args``, if there is one."""
    try:
        is_open = any(x.kind is x.VAR_POSITIONAL for x in inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        is_open = True
    plain = getattr(function, "f", None) or vars(np).get(getattr(function, "__name__", ""))
    return plain if is_open and plain is not function else None


def ufunc_row(inputs: int, outputs: int) -> Row:
    keys = " ".join(map(str, range(inputs, inputs + outputs)))
    return Row((filling(f"{keys} out"),), parameters="x " * inputs + "out " * outputs)


def _unless_copied(keys: str) -> Step:
    def step(effects: Effects, given: Given) -> Effects:
        copy = given.get("copy", True)
        return effects if type(copy) in (bool, int, np.bool_) and copy else effects.plus(pick(given, keys))

    return step


def _unless_mapped(effects: Effects, given: Given) -> Effects | None:
    return effects if given.get("mmap_mode") is None else None


def _if_now(effects: Effects, given: Given) -> Effects:
    is_now = type(text := given.get(0)) is str and text.lower() in ("now", "today")
    return effects.plus(world=World.READS) if is_now else effects


def _if_unseeded(keys: str) -> Step:
    return lambda effects, given: effects.plus(
        world=World.READS if all(x is None for x in pick(given, keys)) else World.NONE
    )


def _advancing(effects: Effects, given: Given) -> Effects:
    generator = given.get(0)
    return effects.plus([generator], World.WRITES if is_global_generator(generator) else World.NONE)


def _if_named_sample(effects: Effects, given: Given) -> Effects:
    """``kstest`` draws a random sample if it is given a distribution's name."""
    return effects.plus(world=World.WRITES) if str in map(type, pick(given, "rvs")) else effects


def _if_random_direction(effects: Effects, given: Given) -> Effects | None:
    is_all = type(direction := given.get("direction", "all")) is str and direction == "all"
    return effects if is_all else drawing(World.WRITES)(effects, given)


def _spawning(effects: Effects, given: Given) -> Effects:
    """``spawn`` also changes the seed sequence, which counts its children."""
    bits = getattr(given.get(0), "bit_generator", given.get(0))
    return effects.plus([given.get(0), getattr(bits, "seed_seq", None)])


def _if_given_a_file(effects: Effects, given: Given) -> Effects | None:
    """Without a file, pandas' writers return the text."""
    keys = "1 path_or_buf path_or_buffer path buf"
    return streaming(keys, World.WRITES)(effects, given) if any(x is not None for x in pick(given, keys)) else None


def _if_displayed(effects: Effects, given: Given) -> Effects:
    disp = given.get("disp")
    return effects.plus(world=World.WRITES) if is_on(given.get("iprint", 1) if disp is None else disp) else effects


def _with_out(classes: str, **groups: str) -> list[tuple[Row | None, str]]:
    """Rows for C methods, which have no signature before NumPy 2.4. Each keyword joins names that share parameters."""
    return [(derived(parameters=f"self {x}"), f"{classes}: {names.replace('_', ' ')}") for names, x in groups.items()]


_SEED = "rng seed random_state"
_DRAWS = derived(drawing(World.WRITES), ignores=_SEED)
_QUIET = derived(ignores="disp")  # here disp chooses between raising and returning an error estimate
# For functions whose random numbers start an iteration, estimate a norm or order a product. They change the result by
# rounding only.
_RANDOMISED = derived(drawing(World.NONE), ignores=_SEED)
_SCALARS = "generic bool integer floating complexfloating float16 float32 float64 longdouble complex64 complex128"
_SCALARS += " clongdouble int8 int16 int32 int64 longlong uint8 uint16 uint32 uint64 ulonglong datetime64 timedelta64"
_ARRAYS = f"ndarray void {_SCALARS}"
_READING = """argpartition argsort astype copy diagonal dumps flatten getfield item nonzero ravel repeat reshape
    searchsorted squeeze swapaxes to_device tobytes tolist tostring transpose view is_integer as_integer_ratio bit_count
    __array_namespace__ __array_wrap__ __dlpack_device__"""
_REDUCING = "all any argmax argmin max mean min prod ptp std sum var"
_SERIES = "Polynomial Chebyshev Legendre Hermite HermiteE Laguerre"

_NUMPY: Rows = {
    "numpy": [
        (DERIVED, "*"),
        (None, "nditer nested_iters memmap"),  # the objects that they return write later
        (KEEPS, "shape ndim size zeros_like ones_like empty_like shares_memory may_share_memory isscalar isrealobj"),
        (KEEPS, "iscomplexobj result_type can_cast promote_types issubdtype finfo iinfo errstate vectorize frompyfunc"),
        (WRITES, "seterr seterrcall setbufsize set_printoptions info show_config show_runtime"),
        (Row((writing("0 dst a arr"),)), "copyto put place putmask put_along_axis fill_diagonal"),
        (derived(_unless_copied("x")), "nan_to_num"),
        (Row((_if_now,)), "datetime64"),
        (Row((streaming("0 file fname", World.READS),)), "loadtxt genfromtxt fromfile fromregex"),
        (derived(streaming("file", World.READS), _unless_mapped), "load"),
        (Row((streaming("0 file fname", World.WRITES),)), "save savez savez_compressed savetxt"),
        (derived(parameters="a b out"), "dot"),
        (derived(parameters="arrays axis out"), "concatenate"),
        (derived(parameters="dates weekmask holidays busdaycal out"), "is_busday"),
        (derived(parameters="begindates enddates weekmask holidays busdaycal out"), "busday_count"),
        (derived(parameters="dates offsets roll weekmask holidays busdaycal out"), "busday_offset"),
        *_with_out("ufunc", reduce="array axis dtype out keepdims initial where", accumulate="array axis dtype out"),
        *_with_out("ufunc", reduceat="array indices axis dtype out"),
        (Row((filling("out"),)), "ufunc: outer"),
        (Row((writing("1"),)), "ufunc: at"),
        (PURE, "ufunc: resolve_dtypes"),
        (PURE, f"{_ARRAYS}: {OPERATORS} {_READING}"),
        (MUTATES, f"{_ARRAYS}: {IN_PLACE} fill sort partition put resize setflags setfield __setstate__"),
        (Row((streaming("1 file", World.WRITES),)), f"{_ARRAYS}: tofile dump"),
        *_with_out(
            _ARRAYS,
            sum_prod="axis dtype out keepdims initial where",
            max_min="axis out keepdims initial where",
            all_any="axis dtype out keepdims" if np.lib.NumpyVersion(np.__version__) < "2.6.0" else "axis out keepdims",
            mean="axis dtype out keepdims",
            std_var="axis dtype out ddof keepdims",
            cumsum_cumprod="axis dtype out",
            argmax_argmin="axis out",
            clip="min max out",
            round="decimals out",
            dot="b out",
            take="indices axis out mode",
            compress="condition axis out",
            trace="offset axis1 axis2 dtype out",
            conj_conjugate="output",  # its ``out`` can only be given by position
            byteswap="inplace",
        ),
        (Row((filling("out"),)), f"{_ARRAYS}: choose"),
        (DERIVED, f"matrix: {_REDUCING}"),
        (PURE, f"matrix: {OPERATORS} getA getA1 getH getI getT flatten ravel squeeze tolist"),
        (MUTATES, f"matrix poly1d flatiter: {IN_PLACE}"),
        (PURE, f"poly1d flatiter: {OPERATORS} __call__ deriv integ copy"),
        (PURE, "dtype finfo iinfo: newbyteorder __eq__ __ne__ __hash__ __getitem__ __len__ __repr__ __str__"),
        (KEEPS, "errstate: __enter__ __exit__"),
    ],
    "numpy.ma": [
        (MASKED, "*"),
        (Row((writing("0 a"),)), "put putmask set_fill_value harden_mask soften_mask"),
        (
            derived(_unless_copied("a x")),
            """fix_invalid masked_equal masked_greater masked_greater_equal masked_inside masked_invalid masked_less
            masked_less_equal masked_not_equal masked_object masked_outside masked_values masked_where""",
        ),
        (DERIVED, f"MaskedArray: {_REDUCING} anom count cumsum cumprod round dot take compress trace"),
        (PURE, f"MaskedArray: {OPERATORS} {_READING} filled compressed"),
        (MUTATES, f"MaskedArray: {IN_PLACE} sort partition put harden_mask soften_mask shrink_mask unshare_mask"),
    ],
    "numpy.polynomial": [
        (DERIVED, "*"),
        (WRITES, "set_default_printstyle"),
        (PURE, f"{_SERIES}: {OPERATORS} __call__ basis cast convert copy cutdeg degree deriv fit fromroots identity"),
        (PURE, f"{_SERIES}: has_samecoef has_samedomain has_sametype has_samewindow integ interpolate linspace"),
        (PURE, f"{_SERIES}: mapparms roots trim truncate"),
    ],
    "numpy._array_api_info": [
        (PURE, "__array_namespace_info__"),
        (PURE, "__array_namespace_info__: capabilities default_device default_dtypes devices dtypes"),
    ],
    "numpy.lib.recfunctions": [(DERIVED, "*"), (Row((writing("0 dst"),)), "assign_fields_by_name")],
    "numpy.rec": [(DERIVED, "*"), (None, "fromfile array")],
    "numpy.testing": [
        (PURE, "assert_ assert_allclose assert_equal assert_almost_equal assert_array_equal assert_array_less"),
        (PURE, "assert_array_almost_equal assert_approx_equal"),
    ],
    "numpy.random": [
        (KEEPS, "Generator"),
        (Row((_if_unseeded("0 seed entropy"),)), "default_rng RandomState SeedSequence"),
        (Row((_if_unseeded("0 seed key"),)), "MT19937 PCG64 PCG64DXSM Philox SFC64"),
        (WRITES, "seed set_bit_generator ranf sample"),
        (READS, "get_bit_generator"),
        (Row((_advancing, filling("out"))), "Generator RandomState MT19937 PCG64 PCG64DXSM Philox SFC64: *"),
        (Row((_advancing, filling("3 out"))), "Generator: random standard_normal"),
        (Row((_advancing, filling("4 out"))), "Generator: standard_exponential standard_gamma"),
        (Row((_advancing, writing("1 x"))), "Generator RandomState: shuffle"),
        (Row((_advancing, _if_unseeded("1 seed"))), "RandomState: seed"),
        (MUTATES, "SeedSequence: spawn"),
        (Row((_spawning,)), "Generator BitGenerator: spawn"),
        (PURE, "SeedSequence: generate_state"),
    ],
}

_SPARSE = " ".join(
    f"{x}_{kind}" for x in ("bsr", "coo", "csc", "csr", "dia", "dok", "lil") for kind in ("array", "matrix")
)
_SPARSE_READING = """asformat asfptype astype conj conjugate copy count_nonzero diagonal dot get getH get_shape getcol
    getformat getmaxprint getnnz getrow getrowview items keys values maximum minimum multiply nonzero power reshape
    tensordot trace transpose tobsr tocoo tocsc tocsr todia todok tolil arcsin arcsinh arctan arctanh ceil deg2rad expm1
    floor log1p rad2deg rint sign sin sinh sqrt tan tanh trunc sorted_indices"""
_INTERPOLATING = """__call__ antiderivative basis_element construct_fast derivative derivatives design_matrix ev
    from_bernstein_basis from_derivatives from_power_basis from_spline get_coeffs get_knots get_residual insert_knot
    integral integrate integrate_1d partial_derivative poles residues roots solve"""
_DISTRIBUTING = """cdf entropy expect interval isf logcdf logpdf logpmf logsf mean median moment nnlf pdf pmf ppf sf
    stats std support var cov mode"""
_OF_DISTRIBUTIONS = [(DERIVED, f"*: {_DISTRIBUTING}"), (PURE, "*: __call__ freeze"), (_DRAWS, "*: rvs")]

_SCIPY: Rows = {
    "scipy.special": [(DERIVED, "*"), (WRITES, "seterr"), (KEEPS, "errstate"), (KEEPS, "errstate: __enter__ __exit__")],
    "scipy.special._multiufuncs": [(DERIVED, "MultiUFunc: __call__")],
    "scipy.special._orthogonal": [(PURE, "orthopoly1d: __call__")],
    "scipy.linalg": [(DERIVED, "*"), (_QUIET, "funm logm signm sqrtm")],
    "scipy.fft": [(DERIVED, "*"), (WRITES, "set_global_backend register_backend")],
    "scipy.signal": [
        (DERIVED, "*"),
        (derived(writing("phi")), "sweep_poly"),  # it converts to radians in place
        (derived(_centring), "lombscargle"),
        (PURE, "lti dlti StateSpace TransferFunction ZerosPolesGain: bode freqresp impulse output step to_discrete"),
        (PURE, f"StateSpace TransferFunction ZerosPolesGain: {OPERATORS} to_ss to_tf to_zpk"),
        (PURE, "CZT ZoomFFT: __call__ points"),
        (PURE, "ShortTimeFFT: from_dual from_window stft stft_detrend istft spectrogram t extent p_max p_num k_max"),
        (MUTATES, "ShortTimeFFT: scale_to"),
    ],
    "scipy.signal._ltisys": [(PURE, "*: to_discrete")],
    "scipy.ndimage": [
        (DERIVED, "*"),
        (derived(filling("distances indices")), "distance_transform_bf distance_transform_cdt distance_transform_edt"),
    ],
    "scipy.interpolate": [
        (DERIVED, "*"),
        (_RANDOMISED, "BarycentricInterpolator barycentric_interpolate"),
        (PURE, f"*: {_INTERPOLATING}"),
        (MUTATES, "*: extend set_smoothing_factor set_yi add_xi clean_up"),
    ],
    "scipy.integrate": [
        (DERIVED, "*"),
        (derived(drawing(World.READS, "qrng")), "qmc_quad"),
        (PURE, "OdeSolution DenseOutput: __call__"),
    ],
    "scipy.optimize": [
        (DERIVED, "*"),
        (_QUIET, "bisect brenth brentq newton ridder toms748"),
        (derived(filling("hess")), "minimize"),  # a quasi-Newton strategy holds the estimate
        (derived(_if_random_direction, ignores=_SEED), "check_grad"),
        (derived(_if_displayed, ignores="disp iprint"), "fmin_slsqp"),
        (WRITES, "show_options linprog_verbose_callback"),
        (None, "quadratic_assignment"),  # its generator is among its options
    ],
    "scipy.sparse": [
        (DERIVED, "*"),
        (Row((streaming("0 file", World.READS),)), "load_npz"),
        (Row((streaming("0 file", World.WRITES),)), "save_npz"),
        (PURE, f"{_SPARSE}: {OPERATORS} {_SPARSE_READING}"),
        (DERIVED, f"{_SPARSE}: argmax argmin max mean min nanmax nanmin sum toarray todense"),
        (MUTATES, f"{_SPARSE}: {IN_PLACE} setdiag resize set_shape eliminate_zeros sum_duplicates sort_indices prune"),
        (MUTATES, f"{_SPARSE}: check_format clear pop popitem setdefault update"),
    ],
    "scipy.sparse.linalg": [
        (DERIVED, "*"),
        (WRITES, "use_solver"),
        (WRITES, "onenormest"),  # its estimate depends on the global generator
        (_RANDOMISED, "eigs eigsh svds"),
        (derived(writing("outer_v")), "lgmres"),
        (derived(writing("CU")), "gcrotmk"),
        (derived(writing("X")), "lobpcg"),
        (PURE, f"LinearOperator: {OPERATORS} __call__ adjoint dot matmat matvec rmatmat rmatvec transpose"),
        (PURE, "SuperLU: solve"),
        (PURE, "LaplacianNd: eigenvalues eigenvectors toarray tosparse"),
    ],
    "scipy.sparse.csgraph": [(DERIVED, "*"), (derived(_unless_copied("csgraph")), "laplacian")],
    "scipy.spatial": [
        (DERIVED, "*"),
        (None, "convex_hull_plot_2d delaunay_plot_2d voronoi_plot_2d"),
        (PURE, "KDTree cKDTree: count_neighbors query query_ball_point query_ball_tree query_pairs"),
        (PURE, "KDTree cKDTree: sparse_distance_matrix"),
        (PURE, "Delaunay: find_simplex lift_points plane_distance"),
        (MUTATES, "ConvexHull Delaunay Voronoi: add_points close"),
    ],
    "scipy.spatial.distance": [(DERIVED, "*"), (derived(drawing(World.NONE), ignores=_SEED), "directed_hausdorff")],
    "scipy.spatial.transform": [
        (DERIVED, "*"),
        (PURE, f"*: {OPERATORS} __call__ align_vectors apply approx_equal concatenate create_group identity inv"),
        (PURE, "*: magnitude mean reduce from_components from_rotation from_translation as_components"),
        (PURE, "*: as_davenport as_dual_quat as_euler as_exp_coords as_matrix as_mrp as_quat as_rotvec from_davenport"),
        (PURE, "*: from_dual_quat from_euler from_exp_coords from_matrix from_mrp from_quat from_rotvec"),
        (_DRAWS, "Rotation: random"),
        (MUTATES, "*: __setitem__"),
    ],
    "scipy.cluster.hierarchy": [(DERIVED, "*"), (None, "dendrogram set_link_color_palette")],
    "scipy.stats": [
        (DERIVED, "*"),
        (WRITES, "bws_test"),  # it resamples by default
        (None, "fit monte_carlo_test power"),  # they draw through callbacks of SciPy's own
        (derived(ignores=_SEED), "iqr rv_continuous rv_discrete BootstrapMethod MonteCarloMethod PermutationMethod"),
        (derived(_if_named_sample), "kstest"),
        (PURE, "gaussian_kde: __call__ evaluate pdf logpdf marginal integrate_box_1d integrate_gaussian integrate_kde"),
        (PURE, "gaussian_kde: covariance_factor scotts_factor silverman_factor"),
        (_DRAWS, "gaussian_kde: resample integrate_box"),
        (MUTATES, "gaussian_kde: set_bandwidth"),
        (PURE, "Covariance: colorize whiten from_cholesky from_diagonal from_eigendecomposition from_precision"),
    ],
    "scipy.stats._distn_infrastructure": [*_OF_DISTRIBUTIONS],
    "scipy.stats._continuous_distns": [*_OF_DISTRIBUTIONS],
    "scipy.stats._multivariate": [*_OF_DISTRIBUTIONS],
    "scipy.stats._distribution_infrastructure": [
        (PURE, f"UnivariateDistribution Mixture: {OPERATORS} {_DISTRIBUTING} ccdf icdf iccdf logccdf ilogcdf ilogccdf"),
        (PURE, "UnivariateDistribution Mixture: logentropy variance standard_deviation skewness kurtosis"),
        (derived(drawing(World.READS), ignores=_SEED), "UnivariateDistribution Mixture: sample"),
    ],
    "scipy.stats.qmc": [(PURE, "scale discrepancy geometric_discrepancy")],
}

_OTHERS: Rows = {
    "pandas": [
        (Row((_if_given_a_file,)), "DataFrame Series: to_csv to_html to_json to_latex to_markdown to_orc to_parquet"),
        (Row((_if_given_a_file,)), "DataFrame Series: to_string to_xml"),
        (WRITES, "DataFrame Series: to_clipboard to_excel to_feather to_hdf to_pickle to_sql to_stata"),
        (WRITES, "to_pickle"),
    ],
    "pandas.tseries.frequencies": [(PURE, "to_offset infer_freq")],
    "matplotlib.pyplot": [(WRITES, "*"), (None, "get_cmap")],
    "matplotlib.axes": [(WRITES, "Axes: *")],
    "matplotlib.figure": [(WRITES, "Figure: *")],
}

# Every public function of these follows the conventions.
_REGULAR = """numpy.linalg numpy.fft numpy.lib.stride_tricks numpy.lib.scimath numpy.lib.array_utils numpy.char
    numpy.strings numpy.dtypes numpy.polynomial.polynomial numpy.polynomial.chebyshev numpy.polynomial.legendre
    numpy.polynomial.hermite numpy.polynomial.hermite_e numpy.polynomial.laguerre numpy.polynomial.polyutils
    scipy.fftpack scipy.signal.windows scipy.differentiate scipy.optimize.elementwise scipy.cluster.vq
    scipy.constants scipy.stats.mstats scipy.stats.contingency"""
ROWS: Rows = _NUMPY | _SCIPY | _OTHERS | {name: [(DERIVED, "*")] for name in _REGULAR.split()}
