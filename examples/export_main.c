/* Prints the path that the exported model predicts from an angle and a speed. export_model.py builds and runs it. */

#include <stdio.h>
#include <stdlib.h>

#include "pendulum.h"

int main(int argc, char **argv) {
  if (argc != 3) {
    fprintf(stderr, "usage: %s ANGLE SPEED\n", argv[0]);
    return 2;
  }
  double start[2] = {atof(argv[1]), atof(argv[2])}, path[5 * 2];
  int status = pendulum(start, path);
  if (status) {
    fprintf(stderr, "the model gave status %d; see pendulum.h\n", status);
    return 1;
  }
  for (int i = 0; i < 5; i++) printf("%20.16f %20.16f\n", path[2 * i], path[2 * i + 1]);
  return 0;
}
