"""For a policy of your own, which `--policy FILE.py:Class` runs. See `docs/guides/eviction.md`."""

from warmturn.cache.checkpoint import Rank
from warmturn.cache.policies.custom import Candidate, Policy

__all__ = ["Candidate", "Policy", "Rank"]
