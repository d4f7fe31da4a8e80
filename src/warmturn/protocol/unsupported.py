"""Request fields that are refused, because ignoring them would change the answer.

The lists apply only to fields that an API's body class does not declare, so `tools` is refused in
`/v1/completions` but served in chat. A value that changes nothing is allowed, and any other unknown
field is ignored.
"""

from collections.abc import Mapping
from typing import Any

from warmturn.errors import RequestError

Unsupported = Mapping[str, tuple[object, ...]]  # the values that are allowed, beside null

_OPENAI: Unsupported = {
    **dict.fromkeys(("tools", "functions", "context_management"), ([],)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    **dict.fromkeys(("audio", "moderation", "web_search_options"), ()),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "suffix": ("",),
    "echo": (False,),
    "prewarm": (False,),  # it is served in `prompt_cache_options`
    "generate": (True,),
    "best_of": (1,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "n": (1,),
}
_VLLM: Unsupported = {
    **dict.fromkeys(("bad_words", "allowed_token_ids", "documents", "logprob_token_ids"), ([],)),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
    **dict.fromkeys(("structured_outputs", "logits_processors", "prompt_logprobs"), ()),
    **dict.fromkeys(("truncate_prompt_tokens", "prompt_embeds", "chat_template"), ()),
    **dict.fromkeys(("add_special_tokens", "use_beam_search", "watermarking"), (False,)),
    "repetition_detection": (),
    "thinking_token_budget": (-1,),
    "include_reasoning": (True,),
    "length_penalty": (1,),
}
_SGLANG: Unsupported = dict.fromkeys(
    ("regex", "ebnf", "stop_regex", "lora_path", "custom_logit_processor"), ("",)
)
_LLAMA_CPP: Unsupported = {
    **dict.fromkeys(("grammar", "json_schema"), ("",)),
    **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range"), (0,)),
    **dict.fromkeys(("typical_p", "tfs_z", "repeat_penalty"), (1,)),
    **dict.fromkeys(("n_probs", "top_a"), (0,)),
    **dict.fromkeys(("n_predict", "reasoning_budget", "thinking_budget_tokens"), (-1,)),
    "top_n_sigma": (-1, 0),
    "lora": ([],),
}
_OLLAMA: Unsupported = {"think": ()}
EVERYWHERE: Unsupported = {**_OPENAI, **_VLLM, **_SGLANG, **_LLAMA_CPP, **_OLLAMA}


def refuse_unsupported(
    given: Mapping[str, Any] | None, fields: Unsupported, path: str = ""
) -> None:
    """Raises if `given` has a refused field. `path` leads to the object, and ends with a dot."""
    for name, value in (given or {}).items():
        if name in fields and value is not None and value not in fields[name]:
            raise unsupported_error(path + name)


def unsupported_error(param: str, what: str = "") -> RequestError:
    message = f"{param} {what} is not supported" if what else f"{param} is not supported"
    return RequestError(message, code="unsupported_parameter", param=param)
