"""A load client for any OpenAI-compatible server."""
