"""One module per workload. ``with_<contestant>(**options)`` sets it up, and gives a function that makes one call
and returns its results on the host. Each imports its own library only, so that it pays for no other."""
