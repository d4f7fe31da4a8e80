"""The terminal chat that `warmturn chat` starts."""
