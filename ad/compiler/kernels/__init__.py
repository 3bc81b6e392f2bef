"""From a graph to steps on buffers, for either target: lowering, fusion and the memory plan."""
