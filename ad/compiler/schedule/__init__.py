"""From steps to IR. A schedule chooses the order and the kind of each loop, for the CPU or for the GPU."""
