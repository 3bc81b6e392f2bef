"""From a graph to native code: simplify, lower, fuse, plan memory, emit, build. Each pass is one module."""
