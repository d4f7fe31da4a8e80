"""One decoder, a file for each mixer, and a short file for each family."""
