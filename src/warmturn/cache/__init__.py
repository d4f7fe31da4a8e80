"""The prefix cache and its eviction policies, with no tensors, I/O, threads or clock. Start at
`prefix_cache.py`."""
