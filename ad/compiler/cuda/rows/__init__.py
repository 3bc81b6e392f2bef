"""Row-wise fusion: kernels that treat the rows of their arrays independently become one launch, with their reductions.

A thread group takes each row, and intermediate values stay in its registers. If small matrix products lie between the
kernels, a thread group takes a tile of several rows instead.
"""
