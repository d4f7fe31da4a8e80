"""The bodies of OpenAI's requests, with vLLM's extras."""

from dataclasses import fields
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError

from warmturn.chat.template import ChatTemplate
from warmturn.chat.tokenizer import Tokenizer
from warmturn.errors import RequestError
from warmturn.request import MAX_CHOICES, MAX_LOGPROBS, Prompt, Request, Sampling

# Fields that would change the answer, with the values that do not. Other unknown ones are ignored.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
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


class Body(BaseModel):
    model_config = ConfigDict(extra="allow")

    model: str | None = None

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            body = cls.model_validate_json(data)
        except ValidationError as error:
            # Of a union's errors, the deepest is from the member that came nearest.
            first = max(error.errors(), key=lambda each: len(each["loc"]))
            param = str(first["loc"][0]) if first["loc"] else None
            raise RequestError(f"{param or 'the body'}: {first['msg']}", param=param) from error
        for name, value in (body.model_extra or {}).items():
            if name in _UNSUPPORTED and value is not None and value not in _UNSUPPORTED[name]:
                raise RequestError(
                    f"{name} is not supported", code="unsupported_parameter", param=name
                )
        return body


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class Generate(Body):
    """What chat and text completions share."""

    n: int | None = None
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
    logit_bias: dict[int, float] | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    cache_salt: str | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None

    def _sampling(self, **overrides: Any) -> Sampling:
        given = {field.name: getattr(self, field.name) for field in fields(Sampling)} | overrides
        return Sampling.of(**given)


class Conversation(Body):
    """The fields that decide how messages are rendered."""

    chat_template_kwargs: dict[str, Any] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    reasoning_effort: str | None = None

    def _render(self, template: ChatTemplate, messages: list[dict[str, Any]]) -> Prompt:
        effort = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        continues, opens = bool(self.continue_final_message), self.add_generation_prompt
        variables = effort | (self.chat_template_kwargs or {})
        return template.render(
            messages, variables, not continues if opens is None else opens, continues
        )


class Chat(Generate, Conversation):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] | None = None

    def requests(self, tokenizer: Tokenizer, template: ChatTemplate) -> list[Request]:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", param="top_logprobs")
        limit = (
            self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        )
        top = (self.top_logprobs or 0) if self.logprobs else None
        sampling = self._sampling(max_tokens=limit, logprobs=top)
        return [Request(self._render(template, self.messages), sampling, self.cache_salt)]


class Completion(Generate):
    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    max_tokens: int | None = 16  # null is the room left, as in vLLM
    logprobs: int | None = None
    echo: bool | None = None
    add_special_tokens: bool = True

    def requests(self, tokenizer: Tokenizer, template: ChatTemplate) -> list[Request]:
        given: Any = self.prompt
        prompts = (
            [given] if isinstance(given, str) or not given or isinstance(given[0], int) else given
        )
        sampling, scored = self._sampling(), bool(self.echo) and self.logprobs is not None
        if len(prompts) * sampling.n > MAX_CHOICES:
            raise RequestError(f"prompts times n must be at most {MAX_CHOICES}", param="prompt")
        ids = (
            tokenizer.encode(p, self.add_special_tokens) if isinstance(p, str) else p
            for p in prompts
        )
        return [Request(Prompt(each), sampling, self.cache_salt, scored) for each in ids]


class Tokenize(Conversation):
    prompt: str | None = None
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)] | None = None
    add_special_tokens: bool = True

    def token_ids(self, tokenizer: Tokenizer, template: ChatTemplate) -> list[int]:
        if self.messages is not None and self.prompt is None:
            return list(self._render(template, self.messages).token_ids)
        if self.prompt is not None and self.messages is None:
            return tokenizer.encode(self.prompt, self.add_special_tokens)
        raise RequestError("give either prompt or messages", param="prompt")


class Detokenize(Body):
    tokens: list[StrictInt]
