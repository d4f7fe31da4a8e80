"""Requests in, tokens out: the scheduler, the sampler and the loop that runs them."""
