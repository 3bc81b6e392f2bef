/* The gradient of loop.py written by hand, as the floor: one byte per iteration records the side that it took. */
#include <stdbool.h>
#include <stdlib.h>

void loop_gradient(const double *start, long iterations, double *gradient) {
  bool *shrank = malloc(iterations);
  double a = start[0], b = start[1], c = start[2], slope = 1;
  for (long iteration = 0; iteration < iterations; iteration++) {
    shrank[iteration] = a + b + c > 1;
    if (shrank[iteration])
      a *= 0.9999, b *= 0.9999, c *= 0.9999;
    else
      a += 1, b += 1, c += 1;
  }
  while (iterations > 0)
    if (shrank[--iterations]) slope *= 0.9999;
  gradient[0] = gradient[1] = gradient[2] = slope;
  free(shrank);
}
