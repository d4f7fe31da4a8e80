"""Measures the loss on a fixed text. Weights that are damaged or misread make it high."""

import math
from contextlib import suppress
from dataclasses import dataclass

from warmturn.check.driver import Driver, new_salt
from warmturn.check.report import Finding, Status
from warmturn.check.text import TEXT
from warmturn.dialogue import Dialogue, Message
from warmturn.errors import RequestError
from warmturn.request import Prompt, Request, Sampling

# Unlike the loss of a token, bits per byte do not depend on the tokenizer.
_MOST_BITS_PER_BYTE = 1.2
_FEWEST_PARAMETERS = 50_000_000  # A smaller model may be sound and still not know English.
_MOST_TOKENS = 512


@dataclass(frozen=True)
class ScoredText:
    """Tokens, and the log-probability of each one after the first."""

    token_ids: list[int]
    logprobs: list[float]


def score_text(driver: Driver) -> ScoredText:
    return _score(driver, driver.loaded.tokenizer.encode(TEXT))


def check_loss(driver: Driver, scored: ScoredText) -> Finding:
    """Finds a fault if the text takes too many bits, both as it is and as a chat reply."""
    tokens = len(scored.logprobs)
    loss = -math.fsum(scored.logprobs) / tokens
    bits = _bits_per_byte(driver, scored, tokens)
    figures = {"loss": loss, "bits_per_byte": bits}
    detail = f"{loss:.3f} over {tokens} tokens, which is {bits:.2f} bits per byte"
    if driver.loaded.spec.weights.parameters < _FEWEST_PARAMETERS:
        return Finding("loss", "skipped", f"{detail}; the model is too small to judge", figures)
    if bits > _MOST_BITS_PER_BYTE and (as_reply := _bits_per_byte_as_reply(driver)):
        detail += f", and {as_reply:.2f} as a chat reply"
        figures["reply_bits_per_byte"] = as_reply
        bits = min(bits, as_reply)
    status: Status = "ok" if bits <= _MOST_BITS_PER_BYTE else "fault"
    return Finding("loss", status, f"{detail} (limit {_MOST_BITS_PER_BYTE})", figures)


def _bits_per_byte_as_reply(driver: Driver) -> float | None:
    """Some chat models predict text badly outside their template, so they get a second try."""
    loaded = driver.loaded
    question = Message("user", "Write a short story about a village and its bridge.")
    dialogue = Dialogue((question,), variables={"enable_thinking": False})
    with suppress(RequestError):  # There may be no template.
        prompt = loaded.template.render(dialogue)
        ids = list(prompt.token_ids)
        if prompt.thinking and (thought := loaded.template.syntax.thought):
            ids += loaded.tokenizer.encode(thought.closer, False)
        scored = _score(driver, ids + loaded.tokenizer.encode(TEXT, False))
        if len(scored.token_ids) > len(ids):
            return _bits_per_byte(driver, scored, len(scored.token_ids) - len(ids))
    return None


def _score(driver: Driver, ids: list[int]) -> ScoredText:
    ids = ids[: min(_MOST_TOKENS, driver.loaded.limits.context)]
    sampling = Sampling(max_tokens=0, logprobs=0)
    run = driver.run(Request(Prompt(ids), sampling, new_salt(), score_prompt=True))
    return ScoredText(ids, [score.logprob for score in run.output.prompt_scores])


def _bits_per_byte(driver: Driver, scored: ScoredText, last_tokens: int) -> float:
    text = driver.loaded.tokenizer.decode(scored.token_ids[-last_tokens:])
    return -math.fsum(scored.logprobs[-last_tokens:]) / math.log(2) / len(text.encode())
