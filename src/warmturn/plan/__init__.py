"""The planner, which replays a trace through the prefix cache. Start at `simulator.py`."""
