"""The tiers below a device, whoever owns it: opening them, storing, and choosing what to load."""
