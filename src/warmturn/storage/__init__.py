"""The bytes behind the cache core."""
