"""The functions and classes of SciPy whose own Python runs on traced values.

Not all of SciPy's Python is safe to trace. Code that masks out a special case, as barycentric interpolation does at its
nodes, has the right value there but the wrong derivative. Each name here passes the replay of SciPy's own tests.
"""

import functools
import sys

_NAMES = {
    "constants": "convert_temperature lambda2nu nu2lambda",
    "integrate": "trapezoid cumulative_trapezoid simpson cumulative_simpson romb fixed_quad",
    "interpolate": """PPoly CubicSpline CubicHermiteSpline PchipInterpolator Akima1DInterpolator pchip_interpolate
        BSpline splder splantider KroghInterpolator krogh_interpolate RBFInterpolator griddata""",
    "linalg": """polar orthogonal_procrustes tanm coshm sinhm tanhm companion leslie fiedler khatri_rao
        convolution_matrix matmul_toeplitz""",
    "ndimage": """convolve correlate convolve1d correlate1d gaussian_filter gaussian_filter1d uniform_filter
        uniform_filter1d laplace sobel prewitt gaussian_laplace gaussian_gradient_magnitude spline_filter
        spline_filter1d map_coordinates shift zoom rotate affine_transform center_of_mass""",
    "optimize": "rosen rosen_der rosen_hess rosen_hess_prod",
    "signal": """convolve correlate fftconvolve oaconvolve convolve2d correlate2d deconvolve lfilter lfilter_zi
        filtfilt sosfilt sosfilt_zi sosfiltfilt savgol_filter savgol_coeffs hilbert hilbert2 detrend wiener resample
        resample_poly upfirdn decimate welch periodogram csd coherence spectrogram stft istft ShortTimeFFT freqz
        freqz_sos sosfreqz freqz_zpk freqs freqs_zpk butter cheby1 cheby2 iirnotch iirpeak firwin bilinear_zpk
        lp2lp_zpk lp2hp_zpk lp2bp_zpk lp2bs_zpk tf2ss lsim step impulse dlsim cont2discrete lti StateSpace
        TransferFunction chirp gausspulse get_window""",
    "signal._ltisys": "StateSpaceContinuous StateSpaceDiscrete TransferFunctionContinuous",
    "signal.windows": "gaussian general_gaussian exponential general_cosine general_hamming kaiser",
    "sparse.linalg": "LinearOperator aslinearoperator",
    "spatial": "procrustes minkowski_distance minkowski_distance_p",
    "spatial.distance": "braycurtis jensenshannon",
    "spatial.transform": "Rotation Slerp RigidTransform",
    "special": "jvp yvp ivp kvp h1vp h2vp",
    "stats": """moment skew kurtosis describe variation zscore zmap gzscore sem gmean hmean gstd iqr
        median_abs_deviation trim_mean circmean circvar circstd entropy pearsonr linregress ttest_1samp ttest_ind
        ttest_rel chisquare gaussian_kde rv_continuous rv_discrete""",
}
# Distributions that families.py lacks. Those not listed special-case some value of a shape parameter, or call C.
_DISTRIBUTIONS = """anglit arcsine betaprime bradford burr burr12 dgamma dweibull exponnorm exponpow exponweib
    fatiguelife fisk foldcauchy foldnorm gengamma genlogistic gennorm gibrat gompertz halfgennorm halflogistic
    hypsecant invweibull johnsonsb johnsonsu laplace_asymmetric levy levy_l loggamma loglaplace lomax moyal nakagami
    powerlaw powerlognorm powernorm semicircular skewcauchy truncexpon weibull_max boltzmann dlaplace logser
    planck"""


@functools.cache
def _of_package(package: str) -> frozenset[object]:
    """The listed objects of one package, skipping names that this version of SciPy lacks."""
    modules = {name: sys.modules.get(f"scipy.{name}") for name in _NAMES if name.partition(".")[0] == package}
    found = {getattr(module, own, None) for name, module in modules.items() for own in _NAMES[name].split()}
    found |= {type(getattr(modules["stats"], name)) for name in _DISTRIBUTIONS.split()} if package == "stats" else set()
    return frozenset(found - {None})


def is_listed(thing: object) -> bool:
    top, package, *_ = [*str(getattr(thing, "__module__", "")).split("."), ""]
    return top == "scipy" and thing in _of_package(package)
