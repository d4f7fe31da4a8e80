"""Text to tokens and back: templates, message boundaries and streamed text."""
