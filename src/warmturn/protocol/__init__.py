"""API bodies to and from the one internal request."""
