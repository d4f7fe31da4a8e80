"""Trains a small EAGLE-3 head, and measures it. docs/benchmarks.md has the method."""
