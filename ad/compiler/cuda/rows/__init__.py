"""Kernels that treat the rows of their arrays apart become one launch on a GPU, reductions and all.

A thread group takes each row, and what one kernel leaves for the next stays in that thread group's registers. Where
small products lie between the kernels, a thread group takes a row tile of several rows instead.
"""
