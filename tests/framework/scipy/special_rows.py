import numpy as np

from .table import Row

ROWS = [
    Row("logsumexp", lambda sp, a, b: sp.special.logsumexp(a, 1, b, True), (2, 3), (3,), compiled=True),
    Row("softmax", lambda sp, x: (sp.special.softmax(x), sp.special.log_softmax(x, axis=0)), (2, 3)),
]


def ufuncs(names):
    return lambda sp, *args: [getattr(sp.special, name)(*args) for name in names.split()]


def of_degrees(names, *parameters):
    return lambda sp, x: ufuncs(names)(sp, np.arange(5)[:, None], *parameters, x)


ROWS += [
    Row("incomplete gamma", ufuncs("gammainc gammaincc gammaincinv gammainccinv"), [0.3, 2.0, 30], (3,), compiled=True),
    Row("incomplete beta", ufuncs("betainc betaincc betaincinv betainccinv"), [0.4, 2.0, 5], 1.5, (3,)),
    Row("student", lambda sp, df, t: (sp.special.stdtr(df, t - 0.5), sp.special.stdtrit(df, t)), 3.0, [0.5, 0.51, 0.9]),
    Row("of one", ufuncs("exprel ellipk ellipe airy sici fresnel wofz exp10 cosm1 softplus factorial lambertw"), (2,)),
    Row("at zero", ufuncs("exprel ellipk ellipe lambertw"), 0.0),
    Row("of two", ufuncs("poch binom comb huber pseudo_huber boxcox boxcox1p"), [0.5, 3.0], [1.7, 0.3], compiled=True),
    Row("boxcox at 0", ufuncs("boxcox"), 2.0, 0.0),
    Row("voigt", ufuncs("voigt_profile"), (3,), 0.7, 0.4),
    Row("polynomials", of_degrees("eval_legendre eval_chebyt eval_chebyu eval_laguerre eval_hermite"), (2,)),
    Row("with a parameter", of_degrees("eval_gegenbauer eval_genlaguerre", 0.7), (2,), compiled=True),
    Row("jacobi", lambda sp, x: (of_degrees("eval_jacobi", 0.5, 1.5)(sp, x), sp.special.eval_hermitenorm(3, x)), (2,)),
    Row(
        "orders",
        lambda sp, x: of_degrees("yn kn expn hankel1 hankel2 spherical_jn spherical_yn polygamma")(sp, x + 1),
        (2,),
    ),
    Row("spherical", lambda sp, x: sp.special.spherical_jn([0, 1, 2], x, True), 0.3),
    Row("complex Bessel", lambda sp, x: ufuncs("jv yv iv kv")(sp, 1.5, x * (1 + 1j)), (2,)),
    Row("hypergeometric", lambda sp, x: (sp.special.hyp1f1(0.5, 2, x), sp.special.hyp2f1(0.5, 1, 2.5, x)), (2,)),
    Row("gamma's kin", lambda sp, x: (sp.special.multigammaln(x + 1, 3), sp.special.zeta(2.5, x)), (2,)),
]
