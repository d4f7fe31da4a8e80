"""What the bodies of all APIs share."""

from abc import abstractmethod
from dataclasses import fields
from typing import Annotated, Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from warmturn.chat.template import ChatTemplate
from warmturn.chat.tokenizer import Tokenizer
from warmturn.dialogue import Json
from warmturn.errors import RequestError
from warmturn.protocol import limits
from warmturn.request import Hint, Request, Sampling

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]  # a long list of bad items is one error

# Fields that would change the answer, with the values that do not. Other unknown ones are ignored.
Unsupported = dict[str, tuple[object, ...]]
_UNSUPPORTED: Unsupported = {
    **dict.fromkeys(("tools", "functions", "bad_words", "allowed_token_ids", "documents"), ([],)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
    **dict.fromkeys(("structured_outputs", "logits_processors", "prompt_logprobs"), ()),
    **dict.fromkeys(("truncate_prompt_tokens", "prompt_embeds", "chat_template", "audio"), ()),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "suffix": ("",),
    "echo": (False,),
    "add_special_tokens": (False,),
    "best_of": (1,),
    "use_beam_search": (False,),
}
_LONGEST = {  # lists, which are measured before they are validated
    **dict.fromkeys(("messages", "input"), (limits.MESSAGES, "messages")),
    **dict.fromkeys(("stop", "stop_sequences"), (limits.STOP_STRINGS, "stop strings")),
    "tools": (limits.TOOLS, "tools"),
}
_UNION_MEMBERS = ("str", "int", "float", "bool")  # as pydantic names them in a location


class Shape(BaseModel):
    model_config = ConfigDict(extra="allow")

    @classmethod
    def of(cls, value: Any, *path: str) -> Self:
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
            raise RequestError(f"{where[1:] or 'the body'}: {first['msg']}", param=param) from error


class Body(Shape):
    UNSUPPORTED: ClassVar[Unsupported] = {}

    model: str | None = None

    @classmethod
    def load(cls, data: bytes) -> Json:
        """Checks only the limits on its size."""
        given = limits.parse(data)
        for name, (limit, what) in _LONGEST.items():
            if isinstance(given.get(name), list):
                limits.check(len(given[name]), limit, what, name)
        return given

    @classmethod
    def parse(cls, data: bytes) -> Self:
        body, unsupported = (
            cls.of(limits.check_finite(cls.load(data))),
            _UNSUPPORTED | cls.UNSUPPORTED,
        )
        for name, value in (body.model_extra or {}).items():
            if name in unsupported and value is not None and value not in unsupported[name]:
                raise unsupported_error(name)
        return body


def unsupported_error(param: str, what: str = "") -> RequestError:
    message = f"{param} {what} is not supported" if what else f"{param} is not supported"
    return RequestError(message, code="unsupported_parameter", param=param)


class Hints(BaseModel):
    model_config = ConfigDict(extra="forbid")

    finished: bool = False
    return_in_s: Annotated[float, Field(ge=0)] | None = None

    @property
    def hint(self) -> Hint | None:
        pause_s = float("inf") if self.finished else self.return_in_s
        return None if pause_s is None else Hint(pause_s)


class Addressed(Body):
    """A body that says whose it is."""

    cache_salt: str | None = None
    cache_hints: Hints | None = None


class Generate(Addressed):
    """Every API takes the sampling options of OpenAI's, with vLLM's extras."""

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

    @abstractmethod
    def requests(self, tokenizer: Tokenizer, template: ChatTemplate) -> list[Request]: ...

    def _sampling(self, **overrides: Any) -> Sampling:
        names = {field.name for field in fields(Sampling)} & type(self).model_fields.keys()
        sampling = Sampling.of(**{name: getattr(self, name) for name in names} | overrides)
        longest = max(map(len, sampling.stop), default=0)
        limits.check(longest, limits.STOP_CHARACTERS, "characters in a string", "stop")
        return sampling
