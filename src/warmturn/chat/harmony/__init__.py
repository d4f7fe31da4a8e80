"""gpt-oss's format. A reply is several messages, each with a header that says what it is."""
