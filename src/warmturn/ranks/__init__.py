"""Tensor parallelism: one engine, in rank 0, whose steps several processes run together.

No sum is ever split, so any number of ranks gives the same bits. `sharding.py` turns a model's
program into each rank's, and `group.py` is what the engine sees of the ranks. Nothing here is
imported for a single rank.
"""
