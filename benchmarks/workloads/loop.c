/* The gradient of loop.py written by hand, as the floor: one byte per trip records the side that it took. */
#include <stdbool.h>
#include <stdlib.h>

void loop_gradient(const double *start, long trips, double *gradient) {
  bool *shrank = malloc(trips);
  double a = start[0], b = start[1], c = start[2], slope = 1;
  for (long trip = 0; trip < trips; trip++) {
    shrank[trip] = a + b + c > 1;
    if (shrank[trip])
      a *= 0.9999, b *= 0.9999, c *= 0.9999;
    else
      a += 1, b += 1, c += 1;
  }
  while (trips > 0)
    if (shrank[--trips]) slope *= 0.9999;
  gradient[0] = gradient[1] = gradient[2] = slope;
  free(shrank);
}
