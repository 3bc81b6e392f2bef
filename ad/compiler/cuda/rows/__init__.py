"""Kernels that treat the rows of their arrays apart become one launch on a GPU, reductions and all.

A team of threads takes each row, and what one kernel leaves for the next stays in that team's registers. Where
small products lie between the kernels, a team takes a band of several rows instead.
"""
