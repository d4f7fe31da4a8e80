"""Guesses tokens ahead, for the model to check in one step. docs/speculation.md says how."""
