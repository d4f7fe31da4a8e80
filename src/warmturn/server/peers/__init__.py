"""Carries histories between the replicas of a fleet, over their own HTTP ports."""
