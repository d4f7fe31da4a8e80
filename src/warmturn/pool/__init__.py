"""The KV cache on the device: its blocks, its pages and their memory. Start at `pages.py`."""
