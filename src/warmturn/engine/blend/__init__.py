"""CacheBlend: reuses the KV of a prompt's content parts wherever they now stand."""
