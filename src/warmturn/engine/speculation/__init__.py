"""Guesses tokens ahead, for the model to check in one step. docs/guides/speculation.md says how."""
