"""Finds the method that `--speculative-config` asks for, and the head that it needs, if any."""

from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from warmturn.engine.speculation.checkpoint import CheckpointHead, read_head_settings
from warmturn.engine.speculation.config import LONGEST_DRAFT, SpeculativeConfig
from warmturn.engine.speculation.dflash import DFlashHead
from warmturn.engine.speculation.dspark import DSparkHead
from warmturn.engine.speculation.eagle3 import Eagle3Head
from warmturn.engine.speculation.head import Head
from warmturn.engine.speculation.mtp import MtpHead
from warmturn.errors import SetupError
from warmturn.model.checkpoint import AnySource, open_source
from warmturn.model.config import ModelConfig, check_folder
from warmturn.model.settings import read_settings

# By their `speculators_model_type`, which is also the name of their method.
CHECKPOINT_HEADS: dict[str, type[CheckpointHead]] = {
    "eagle3": Eagle3Head,
    "dflash": DFlashHead,
    "dspark": DSparkHead,
}


@contextmanager
def blaming_drafter(config: SpeculativeConfig) -> Iterator[None]:
    """Makes an error say that it concerns the drafter's checkpoint, and not the model's."""
    try:
        yield
    except SetupError as error:
        raise SetupError(f"the drafter {config.model} cannot be used: {error}") from error


def complete(config: SpeculativeConfig) -> SpeculativeConfig:
    """Fills in the method and the length of a draft from a head's `config.json`."""
    if not config.model:
        return config
    with blaming_drafter(config):
        folder = open_source(config.model).folder
        check_folder(folder)
        method = _method_of(read_settings(folder))
        if config.method not in ("draft_model", method):
            raise SetupError(f"its method is {method}, and not {config.method}")
        if config.min_confidence is not None and method != "dspark":
            raise SetupError("min_confidence is only for the method dspark")
        if method not in CHECKPOINT_HEADS:
            return config
        settings = read_head_settings(folder, CHECKPOINT_HEADS[method].settings_type)
        most = settings.most_tokens or LONGEST_DRAFT
        if (length := config.num_speculative_tokens or 0) > most:
            raise SetupError(
                f"it drafts at most {most} tokens, not num_speculative_tokens={length}"
            )
    length = length or min(most, settings.trained_tokens or config.longest_draft)
    return msgspec.structs.replace(config, method=method, num_speculative_tokens=length)


def open_head(
    config: SpeculativeConfig | None, source: AnySource, model: ModelConfig
) -> Head | None:
    """Describes the head that a completed config asks for. It fetches no weights."""
    if config and config.method == "mtp":
        return MtpHead(source, model)
    if config and config.model and config.method in CHECKPOINT_HEADS:
        with blaming_drafter(config):
            return CHECKPOINT_HEADS[config.method](open_source(config.model), model)
    return None


def _method_of(settings: dict[str, object]) -> str:
    kind = settings.get("speculators_model_type")
    if kind is None:
        architectures = str(settings.get("architectures"))
        if any(name in architectures.lower() for name in CHECKPOINT_HEADS):
            raise SetupError(
                f"a head ({architectures}) must be in the format of the speculators package; "
                "`speculators convert` writes that"
            )
        return "draft_model"
    if not (isinstance(kind, str) and kind in CHECKPOINT_HEADS):
        raise SetupError(
            f"its speculators_model_type is {kind!r}; these are served: "
            + ", ".join(CHECKPOINT_HEADS)
        )
    return kind
