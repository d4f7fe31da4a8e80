"""Checks a request against the model, and fills in the model's defaults."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from warmturn.chat.constraint import Constraints
from warmturn.engine.choice import AcceptedRequest
from warmturn.engine.footprint import LAST_TURNS_BYTES, footprint_bytes
from warmturn.errors import ContextFullError, RequestError, SetupError
from warmturn.model.fields import token_ids
from warmturn.model.settings import read_json
from warmturn.pool.pages import Geometry
from warmturn.request import Request, Sampling, token_array
from warmturn.sizes import format_size

# Fields of generation_config.json that would change the output, with the value that does not.
_UNSUPPORTED: dict[str, object] = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "no_repeat_ngram_size", "penalty_alpha"), 0),
    **dict.fromkeys(("min_length", "min_new_tokens", "top_h", "token_healing", "dola_layers"), 0),
    **dict.fromkeys(("bad_words_ids", "begin_suppress_tokens"), None),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "force_words_ids"), None),
    **dict.fromkeys(("sequence_bias", "exponential_decay_length_penalty"), None),
    **dict.fromkeys(("stop_strings", "watermarking_config"), None),
    "encoder_no_repeat_ngram_size": 0,
}


class _Defaults(msgspec.Struct):
    """The fields of `generation_config.json` that give a request's defaults."""

    do_sample: bool = True
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    max_tokens: int | None = msgspec.field(default=None, name="max_new_tokens")


@dataclass(frozen=True)
class GenerationConfig:
    """What `generation_config.json` says."""

    defaults: dict[str, Any]  # for fields of Sampling
    eos_ids: frozenset[int]
    suppressed_ids: list[int]


def read_generation(
    folder: Path, vocab_size: int, *eos: int | list[int] | None
) -> GenerationConfig:
    """Reads `generation_config.json`. `eos` are the EOS ids that the model names elsewhere."""
    path = folder / "generation_config.json"
    stored = read_json(path) if path.exists() else {}
    raw = {name: value for name, value in stored.items() if value not in (None, [])}
    for name, neutral in _UNSUPPORTED.items():
        if raw.get(name, neutral) != neutral:
            raise SetupError(f"generation_config.json's {name}={raw[name]!r} is not supported")
    try:
        defaults = msgspec.structs.asdict(msgspec.convert(raw, _Defaults, strict=False))
        if not defaults.pop("do_sample"):
            defaults["temperature"] = 0.0
        Sampling(**defaults)
        listed = token_ids(raw, "suppress_tokens", path.name)
        suppressed = token_array(listed, vocab_size, "suppress_tokens")
    except (RequestError, msgspec.ValidationError) as error:
        raise SetupError(f"in generation_config.json, {error}") from error
    if len(set(listed)) == vocab_size:
        raise SetupError("generation_config.json's suppress_tokens leaves no token")
    stated = [i for ids in eos for i in (ids if isinstance(ids, list) else [ids]) if i is not None]
    eos_ids = frozenset([*token_ids(raw, "eos_token_id", path.name), *stated])
    return GenerationConfig(defaults, eos_ids, suppressed.tolist())


@dataclass(frozen=True)
class Limits:
    """What a request is checked against: the model, the options and the size of the KV cache."""

    vocab_size: int
    max_model_len: int
    pool_tokens: int  # the longest sequence that the pool holds
    pool_bytes: int
    geometry: Geometry
    generation: GenerationConfig
    constraints: Constraints
    blend_refusal: str | None = None  # why `cache_blend` cannot be served

    @property
    def context(self) -> int:
        """The longest sequence that can be served."""
        return min(self.max_model_len, self.pool_tokens)

    def accept(self, request: Request) -> AcceptedRequest:
        """Checks a request, fills in its defaults and compiles its grammar. It may be called on any
        thread, and raises `RequestError`."""
        prompt = token_array(request.prompt.token_ids, self.vocab_size, "prompt")
        if not len(prompt):
            raise RequestError("the prompt is empty", param="prompt")
        salt = request.cache_salt
        if salt is not None and not (isinstance(salt, str) and salt):
            raise RequestError("cache_salt must be text, and not empty", param="cache_salt")
        if request.blend and self.blend_refusal:
            message = f"cache_blend is not supported here: {self.blend_refusal}"
            raise RequestError(message, code="unsupported_parameter", param="cache_blend")
        asked = request.sampling
        defaults = self.generation.defaults
        sampling = replace(
            asked, **{k: v for k, v in defaults.items() if getattr(asked, k) is None}
        )
        token_array(list(sampling.logit_bias), self.vocab_size, "logit_bias")
        stop_ids = token_array(sampling.stop_token_ids, self.vocab_size, "stop_token_ids").tolist()
        if not sampling.ignore_eos:
            stop_ids += [i for i in self.generation.eos_ids if 0 <= i < self.vocab_size]
        suppressed = self.generation.suppressed_ids
        if sampling.min_tokens and len({*stop_ids, *suppressed}) == self.vocab_size:
            message = "min_tokens cannot be met: every token stops or is suppressed"
            raise RequestError(message, param="min_tokens")

        room = self.context - len(prompt)
        if room < (sampling.max_tokens != 0):
            raise ContextFullError(len(prompt), self.context, self._too_long(len(prompt)))
        max_tokens = room if sampling.max_tokens is None else min(room, int(sampling.max_tokens))
        form = request.form
        thinking = request.prompt.thinking
        constraint = self.constraints.compile(form, thinking) if form else None
        request = replace(request, sampling=sampling)
        dialogue_bytes = footprint_bytes(request.prompt.dialogue, LAST_TURNS_BYTES)
        return AcceptedRequest(
            request, prompt, max_tokens, frozenset(stop_ids), suppressed, constraint, dialogue_bytes
        )

    def _too_long(self, tokens: int) -> str:
        message = f"the prompt has {tokens} tokens and needs {tokens + 1} with one of output."
        if tokens >= self.max_model_len:
            return message
        need_bytes = self.geometry.request_bytes(tokens + 1)
        return (
            f"{message} That takes a pool of {format_size(need_bytes)} ({need_bytes} bytes), "
            f"and --device-cache is {format_size(self.pool_bytes)}."
        )
