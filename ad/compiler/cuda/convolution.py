"""Direct convolution of real vectors. CuPy's may use an FFT, which spreads one NaN over the whole result."""

from flatgrad.ad.compiler.cuda import self_tests
from flatgrad.ad.compiler.cuda.libraries import Handles, PrimitiveCall, launch

_WARP = 32


class DirectConvolution(PrimitiveCall):
    libraries, dtypes = (), "fd"
    self_test = self_tests.CONVOLUTIONS

    def start(self, handles: Handles, scratch: int, *addresses: int) -> None:
        n, m, length = (view.size for view in self.views)
        group, words = _WARP if min(n, m) >= _WARP else 1, self.views[0].dtype.itemsize // 4
        launch("fg_convolve", length * group, *addresses, n, m, self.params["start"], length, words, group)
