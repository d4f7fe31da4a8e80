"""The planner: it replays a trace through the server's cache core, with no tensors."""
