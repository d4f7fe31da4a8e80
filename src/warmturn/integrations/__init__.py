"""warmturn inside other engines."""
