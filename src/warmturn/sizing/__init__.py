"""The size of a model's state, from its `config.json` alone."""
