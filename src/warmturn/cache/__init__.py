"""The cache core: which state is where, and what to give up. No tensors, I/O or threads."""
