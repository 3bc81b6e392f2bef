"""Sparse arrays whose stored values may be traced. With no traced input, each function returns SciPy's own result."""

from flatgrad import exports
from flatgrad.ad.scipy.sparse import cg, coo_array, csc_array, csr_array, diags_array, spsolve

__all__ = ["cg", "coo_array", "csc_array", "csr_array", "diags_array", "spsolve"]

exports.publish(__name__)
