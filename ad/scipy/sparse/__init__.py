"""Sparse arrays: a fixed sparsity pattern and a traced vector of stored values.

The index arithmetic of each operation, its plan, is computed once per pattern and ignores the values, so a stored zero
keeps its derivative. The values go through gathers, segment sums and the primitives of products.py. Importing this
package does not import SciPy.
"""

from flatgrad.ad.scipy.sparse import interop
from flatgrad.ad.scipy.sparse.constructors import coo_array, csc_array, csr_array, diags_array
from flatgrad.ad.scipy.sparse.solvers import cg, spsolve

__all__ = ["cg", "coo_array", "csc_array", "csr_array", "diags_array", "interop", "spsolve"]
