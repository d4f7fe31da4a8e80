"""Disaggregated prefill: a decoder has its prompts computed by a prefill worker."""
