"""Policies choose which checkpoints to take, and which to give up. Full KV goes with the last
checkpoint that uses it."""
