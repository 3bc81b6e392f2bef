// The threads of a launch as fibres, one block after another.
//
// A device promises no order. So each warp runs as far as its barriers let it before the next one starts, and each lane
// likewise, from the first to the last or the other way round. A missing barrier shows in one order or the other.
#include <setjmp.h>
#include <stdint.h>
#include <stdlib.h>
#include <ucontext.h>

#include "threads.h"

dim threadIdx, blockIdx, blockDim, gridDim;

namespace {

enum State { READY, IN_WARP, IN_BLOCK, CONVERGING, ENDED };
struct Thread { jmp_buf place; State state; unsigned mask, offered, source, received; bool exists; } threads[1024];

jmp_buf scheduler;
void (*kernel)(const uint64_t *);
const uint64_t *arguments;
int fault;

Thread &pause(State state) {
  Thread &own = threads[threadIdx.x];
  own.state = state;
  if (!_setjmp(own.place)) _longjmp(scheduler, 1);
  return own;
}

void fibre() {
  for (;;) kernel(arguments), pause(ENDED);
}

void resume(unsigned t) {
  static ucontext_t start;
  threadIdx.x = t;
  if (_setjmp(scheduler)) return;
  if (threads[t].exists) _longjmp(threads[t].place, 1);
  static char *stacks = (char *)malloc(1024 << 17);
  getcontext(&start);
  start.uc_stack = {stacks + (t << 17), 0, 1 << 17};
  makecontext(&start, fibre, 0);
  threads[t].exists = true;
  setcontext(&start);
}

unsigned lanes_in(Thread *warp, unsigned count, State state, unsigned mask = 0) {
  unsigned found = 0;
  for (unsigned i = 0; i < count; i++) found |= (warp[i].state == state && (!mask || warp[i].mask == mask)) << i;
  return found;
}

// Releases the lanes whose barrier is complete. False if there are none.
bool release(Thread *warp, unsigned count) {
  bool any = false;
  for (unsigned i = 0; i < count; i++) {
    unsigned mask = warp[i].mask;
    if (warp[i].state != IN_WARP || lanes_in(warp, count, IN_WARP, mask) != mask) continue;
    for (unsigned j = 0; j < count; j++)
      if (mask >> j & 1) warp[j].state = READY, warp[j].received = mask >> warp[j].source & 1 ? warp[warp[j].source].offered : ~0u;
    any = true;
  }
  unsigned converged = any ? 0 : lanes_in(warp, count, CONVERGING);
  for (unsigned j = 0; j < count; j++)
    if (converged >> j & 1) warp[j].state = READY, warp[j].received = converged;
  return any || converged;
}

// False if some threads wait for others that have ended, or that wait elsewhere.
bool run_block(bool backwards) {
  for (unsigned warps = (blockDim.x + 31) / 32;;) {
    for (unsigned t = 0; t < blockDim.x; t++) threads[t].state = READY;
    for (unsigned w = 0; w < warps; w++) {
      unsigned first = 32 * (backwards ? warps - 1 - w : w), count = blockDim.x - first < 32 ? blockDim.x - first : 32;
      do
        for (unsigned i = 0; i < count; i++)
          if (unsigned t = first + (backwards ? count - 1 - i : i); threads[t].state == READY) resume(t);
      while (release(threads + first, count));
    }
    for (unsigned t = 0; t < blockDim.x; t++)
      if (threads[t].state == IN_WARP || threads[t].state != threads[0].state) return false;
      else if (threads[t].state == IN_BLOCK && threads[t].mask != threads[0].mask) return false;
    if (threads[0].state == ENDED) return true;
  }
}

}  // namespace

unsigned shim_exchange(unsigned mask, unsigned value, unsigned source) {
  Thread &own = threads[threadIdx.x];
  own.mask = mask, own.offered = value, own.source = source;
  return pause(IN_WARP).received;
}

unsigned shim_converged() { return pause(CONVERGING).received; }

void shim_barrier(unsigned line) { threads[threadIdx.x].mask = line, pause(IN_BLOCK); }

int shim_launch(void (*run)(const uint64_t *), void (*prepare)(), unsigned grid, unsigned block, const uint64_t *words, int backwards) {
  kernel = run, arguments = words, gridDim.x = grid, blockDim.x = block, fault = 0;
  for (unsigned b = 0; b < grid; b++) {
    blockIdx.x = backwards ? grid - 1 - b : b;
    prepare();
    if (run_block(backwards)) continue;
    for (Thread &thread : threads) thread.exists = false;
    return 1;
  }
  return fault;
}

// What GCC's sanitiser calls.
#define HANDLER(name, number) extern "C" void __ubsan_handle_##name() { fault = number; }
HANDLER(add_overflow, 2) HANDLER(sub_overflow, 2) HANDLER(mul_overflow, 2) HANDLER(negate_overflow, 2)
HANDLER(divrem_overflow, 2) HANDLER(shift_out_of_bounds, 2) HANDLER(type_mismatch_v1, 3)
