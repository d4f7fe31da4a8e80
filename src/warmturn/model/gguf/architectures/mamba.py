"""The tensors of a Mamba-2 layer, which Granite and Nemotron-H share."""

from warmturn.model.gguf.architectures.common import Conversion

_NAMES = {
    "ssm_in": "in_proj",
    "ssm_conv1d": "conv1d",
    "ssm_dt.bias": "dt_bias",
    "ssm_a": "A_log",
    "ssm_d": "D",
    "ssm_norm": "norm",
    "ssm_out": "out_proj",
}


def rename_with_mamba(model: Conversion, block: str, names: dict[str, str]) -> None:
    """Renames all of a model's tensors. `block` is the family's name for its Mamba-2 mixer."""
    model.rename({theirs: f"{block}.{ours}" for theirs, ours in _NAMES.items()} | names)
    model.restore_decay_rates()
    model.reshape((-1,), f"{block}.A_log", f"{block}.D", f"{block}.norm.weight")
    model.reshape((-1, 1, model.get("ssm.conv_kernel")), f"{block}.conv1d.weight")
