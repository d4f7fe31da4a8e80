"""What agents send: recorded conversations and a seeded generator. No HTTP, no tensors."""
