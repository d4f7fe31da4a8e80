"""`warmturn check`: tries one checkpoint, with the user's options, on the user's hardware."""
