"""The Triton kernels, for NVIDIA's and AMD's GPUs. `runner.py` is the place to start reading.

A token's results are the same in any batch, because no sum is split by anything but absolute
positions, and every op but matmul runs the same compiled kernels at every size of step.
"""
