"""Sparse arrays whose stored values may be traced, with SciPy's signatures. Given nothing traced, they are SciPy's."""

from flatgrad import exports
from flatgrad.ad.scipy.sparse import cg, coo_array, csc_array, csr_array, diags_array, spsolve

__all__ = ["cg", "coo_array", "csc_array", "csr_array", "diags_array", "spsolve"]

exports.publish(__name__)
