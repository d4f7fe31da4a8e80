"""What the bodies of all APIs share."""

import sys
from abc import abstractmethod
from dataclasses import fields
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from warmturn.chat.template import ChatTemplate
from warmturn.chat.tokenizer import Tokenizer
from warmturn.dialogue import Json
from warmturn.errors import RequestError
from warmturn.protocol import limits
from warmturn.protocol.blend import read_share
from warmturn.protocol.unsupported import EVERYWHERE, Unsupported, refuse_unsupported
from warmturn.request import Blend, Hint, Prompt, Request, Sampling

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]  # a long list of bad items is one error

_LONGEST = {  # lists, which are measured before they are validated
    **dict.fromkeys(("messages", "input"), (limits.MESSAGES, "messages")),
    **dict.fromkeys(("stop", "stop_sequences"), (limits.STOP_STRINGS, "stop strings")),
    "tools": (limits.TOOLS, "tools"),
}
_UNION_MEMBERS = ("str", "int", "float", "bool")  # as pydantic names them in a location


class JsonObject(BaseModel):
    """An object in a request. Unknown fields are kept, and a failed check is a `RequestError`."""

    model_config = ConfigDict(extra="allow")

    @classmethod
    def of(cls, value: Any, *path: str) -> Self:
        """Validates a value. `path` leads to it, for the error's message."""
        try:
            return cls.model_validate(value)
        except ValidationError as error:
            # Of a union's errors, the deepest is from the member that came nearest.
            first = max(error.errors(), key=lambda each: len(each["loc"]))
            steps = [*path, *first["loc"]]
            where = "".join(
                f"[{step}]" if isinstance(step, int) else f".{step}"
                for step in steps
                if isinstance(step, int)
                or (step.isidentifier() and step == step.lower() and step not in _UNION_MEMBERS)
            )
            param = str(steps[0]) if steps else None
            # pydantic's own words for this one would name our class.
            fault = "Input should be an object" if first["type"] == "model_type" else first["msg"]
            raise RequestError(f"{where[1:] or 'the body'}: {fault}", param=param) from None


class RequestBody(JsonObject):
    """A whole request body. `UNSUPPORTED` lists the fields that its API must refuse."""

    UNSUPPORTED: ClassVar[Unsupported] = {}

    model: str | None = None

    @classmethod
    def load(cls, data: bytes) -> Json:
        """Parses the JSON, and checks only the limits on its size."""
        given = limits.parse(data)
        for name, (limit, what) in _LONGEST.items():
            if isinstance(given.get(name), list):
                limits.check(len(given[name]), limit, what, name)
        return given

    @classmethod
    def parse(cls, data: bytes) -> Self:
        """Parses and validates a body."""
        body = cls.of(limits.check_finite(cls.load(data)))
        refuse_unsupported(body.model_extra, {**EVERYWHERE, **cls.UNSUPPORTED})
        return body


class CacheHints(BaseModel):
    """The `cache_hints` field, which says when a conversation is expected back."""

    model_config = ConfigDict(extra="forbid")

    finished: bool = False
    return_in_s: Annotated[float, Field(ge=0)] | None = None

    @property
    def hint(self) -> Hint | None:
        pause_s = float("inf") if self.finished else self.return_in_s
        return None if pause_s is None else Hint(pause_s)


class CacheAwareBody(RequestBody):
    """A body with the fields that address the cache."""

    cache_salt: str | None = None
    cache_hints: CacheHints | None = None


class _CacheOptions(JsonObject):
    """OpenAI's `prompt_cache_options`."""

    prewarm: bool | None = None


class GenerationBody(CacheAwareBody):
    """A body that asks for text. Every API takes OpenAI's sampling options, with vLLM's extras."""

    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Annotated[dict[int, float], Field(fail_fast=True)] | None = None
    stop: str | Items[str] | None = None
    stop_token_ids: Items[int] | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    stream: bool | None = None
    prompt_cache_options: _CacheOptions | None = None
    cache_blend: Any = None

    @property
    def prewarms(self) -> bool:
        """Whether the prompt is only to be cached, and nothing generated."""
        return bool(self.prompt_cache_options and self.prompt_cache_options.prewarm)

    @abstractmethod
    def requests(
        self, tokenizer: Tokenizer, template: ChatTemplate, context: int = sys.maxsize
    ) -> list[Request]:
        """Renders the body as the engine's requests, one for each prompt. `context` is the most
        tokens in a prompt and its reply."""

    def blend(self, prompt: Prompt, template: ChatTemplate) -> Blend | None:
        """What `cache_blend` asks for one of the body's prompts."""
        if (share := read_share(self.cache_blend)) is None:
            return None
        if prompt.dialogue is None:
            message = "cache_blend reuses the content parts of messages, and this prompt has none"
            raise RequestError(message, code="unsupported_parameter", param="cache_blend")
        return template.blend(prompt.dialogue, share)

    def _sampling(self, **overrides: Any) -> Sampling:
        names = {field.name for field in fields(Sampling)} & type(self).model_fields.keys()
        overrides |= {"max_tokens": 0} if self.prewarms else {}
        sampling = Sampling.of(**{name: getattr(self, name) for name in names} | overrides)
        longest = max(map(len, sampling.stop), default=0)
        limits.check(longest, limits.STOP_CHARACTERS, "characters in a string", "stop")
        return sampling
