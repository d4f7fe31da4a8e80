"""Compares the log-probabilities of the fixed text with those from `transformers`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from statistics import fmean
from typing import Any, Self

import torch
import transformers

from warmturn.check.loss import ScoredText
from warmturn.check.report import Finding
from warmturn.engine import machine
from warmturn.engine.startup import LoadedModel
from warmturn.model.families import REWRITES
from warmturn.model.rope import settle_longrope
from warmturn.model.settings import read_settings
from warmturn.sizes import format_size

_NAME = "transformers"
_FLOATS = {"float32", "float16", "bfloat16"}
_MEMORY_MARGIN = 1.5  # While it loads, it also holds tensors as they are stored.
# How far log-probabilities may differ on average, by the narrowest numbers that either side uses.
_TOLERANCES = {32: 0.005, 16: 0.08, 8: 0.2, 4: 0.8}


@dataclass(frozen=True)
class ParityCase:
    """What the comparison needs of a model. It outlives the model, whose memory is freed first."""

    folder: Path
    parameters: int
    max_model_len: int | None
    narrowest_bits: int  # Of the weights and the KV. It is a key of `_TOLERANCES`.

    @classmethod
    def of(cls, loaded: LoadedModel) -> Self:
        options = loaded.options
        weights = loaded.spec.weights
        forms = set(weights.bytes_by_form)
        bits = 32 if forms == {"float32"} and options.kv_cache_dtype in ("auto", "float32") else 16
        # Both sides decode a quantised checkpoint alike, but the kernels also round activations.
        if forms - _FLOATS or options.kv_cache_dtype in ("int8", "fp8"):
            bits = 4 if options.quantization == "int4" else 8
        return cls(loaded.spec.source.folder, weights.parameters, options.max_model_len, bits)


def check_parity(case: ParityCase, scored: ScoredText) -> Finding:
    """Scores the same tokens with `transformers`, if it can run the model in the free memory."""
    if not any(case.folder.glob("*.safetensors")):
        return Finding(_NAME, "skipped", "the checkpoint is not in safetensors")
    free_bytes = machine.free_memory_bytes()
    bytes_for_each_byte = int(case.parameters * _MEMORY_MARGIN)
    dtype = torch.float32 if 4 * bytes_for_each_byte <= free_bytes else torch.bfloat16
    if (need_bytes := dtype.itemsize * bytes_for_each_byte) > free_bytes:
        detail = f"it needs {format_size(need_bytes)}, and {format_size(free_bytes)} is free"
        return Finding(_NAME, "skipped", detail)
    try:
        with _silenced():
            expected = _logprobs(_load(case, dtype), scored.token_ids)
    except Exception as error:  # `transformers` raises many types, and none is our fault.
        return Finding.of_error(_NAME, "skipped", "it cannot run this checkpoint", error)
    gaps = [abs(ours - theirs) for ours, theirs in zip(scored.logprobs, expected, strict=True)]
    # In bfloat16, `transformers` rounds every activation, which costs about as much as int8 does.
    limit = _TOLERANCES[min(case.narrowest_bits, 32 if dtype == torch.float32 else 8)]
    mean = fmean(gaps)
    loss = -fmean(expected)
    detail = (
        f"log-probabilities differ by {mean:.2g} on average (limit {limit}); "
        f"its loss is {loss:.3f} in {str(dtype).removeprefix('torch.')}"
    )
    figures = {"mean_difference": mean, "max_difference": max(gaps), "loss": loss}
    return Finding(_NAME, "ok" if mean <= limit else "fault", detail, figures)


def _load(case: ParityCase, dtype: torch.dtype) -> Any:
    """Loads the model in `transformers`, and runs none of the checkpoint's own code."""
    config = _config(case.folder)
    settle_longrope(config.get_text_config(), case.max_model_len)
    _ask_for_plain_floats(getattr(config, "quantization_config", None) or {})
    is_multimodal = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    kind: Any = transformers.AutoModelForCausalLM
    if is_multimodal and config.get_text_config() is not config:
        kind = transformers.AutoModelForImageTextToText
    model, loading = kind.from_pretrained(
        case.folder, config=config, dtype=dtype, trust_remote_code=False, output_loading_info=True
    )
    if missing := loading["missing_keys"]:  # It would fill them with random numbers.
        raise ValueError(f"it finds no {min(missing)}")
    if unread := [name for name in loading["unexpected_keys"] if ".weight_scale" in name]:
        raise ValueError(f"it does not read {min(unread)}")
    return model


def _ask_for_plain_floats(quantization: dict[str, Any]) -> None:
    """Edits the config so that `transformers` decodes weights, and rounds no activations or KV."""
    if quantization.get("quant_method") in ("compressed-tensors", "fp8", "mxfp4"):
        quantization["dequantize"] = True
    if quantization.get("quant_method") == "compressed-tensors":
        quantization["kv_cache_scheme"] = None
        for group in quantization.get("config_groups", {}).values():
            group.update(input_activations=None, output_activations=None)


def _config(folder: Path) -> Any:
    """Some published configs are for the checkpoint's own code, and `transformers` misreads them
    as they are."""
    settings = read_settings(folder)
    if rewrite := REWRITES.get(settings["model_type"]):
        settings = rewrite(settings)
        return transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
    return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _logprobs(model: Any, token_ids: list[int]) -> list[float]:
    ids = torch.tensor(token_ids)
    with torch.no_grad():
        logits = model(ids[None], use_cache=False).logits[0, :-1].float()
    logprobs = -torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none")
    if not logprobs.isfinite().all():
        raise FloatingPointError("its logits are not finite")
    return logprobs.tolist()


@contextmanager
def _silenced() -> Iterator[None]:
    """Keeps progress bars and advice out of the report."""
    log = logging.getLogger("transformers")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
            yield
    finally:
        log.setLevel(level)
