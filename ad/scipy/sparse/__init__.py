"""Sparse arrays: a fixed pattern and a traced vector of stored values.

Where values go is worked out once per pattern, from positions alone, so a stored zero keeps its derivative. The
arithmetic is gathers, segment sums and the primitives of products.py. Importing this does not import SciPy.
"""

from flatgrad.ad.scipy.sparse import interop
from flatgrad.ad.scipy.sparse.constructors import coo_array, csc_array, csr_array, diags_array
from flatgrad.ad.scipy.sparse.solvers import cg, spsolve

__all__ = ["cg", "coo_array", "csc_array", "csr_array", "diags_array", "interop", "spsolve"]
