"""The size of a model's state, from its `config.json` alone."""

from warmturn.plan.sizing.total import Sizing, planned_dtype, read_sizing

__all__ = ["Sizing", "planned_dtype", "read_sizing"]
