// What threads.cpp offers to the kernels.
#include <stdint.h>

extern "C" {
extern struct dim { unsigned x; } threadIdx, blockIdx, blockDim, gridDim;

// Waits for the lanes in the mask, and gives the value of one of them.
unsigned shim_exchange(unsigned mask, unsigned value, unsigned source);
// Waits until no lane of the warp can go on, and gives those that have come here.
unsigned shim_converged();
// Waits for the whole block, which must come to the same line.
void shim_barrier(unsigned line);
// Calls `prepare` before each block. Gives 0, or the number of a fault in kernels.py.
int shim_launch(void (*kernel)(const uint64_t *), void (*prepare)(), unsigned grid, unsigned block, const uint64_t *words, int backwards);
}
