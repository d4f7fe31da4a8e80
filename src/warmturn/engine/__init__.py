"""The scheduler, the cache manager, the model runner and their loop. Start at `engine.py`."""
