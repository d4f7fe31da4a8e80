"""The prefix cache and its eviction policies. It has no tensors, I/O, threads or clock."""
