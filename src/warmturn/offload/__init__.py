"""Everything below the device: the host, disk and remote tiers. Start at `manager.py`."""
