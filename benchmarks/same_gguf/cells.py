"""The timed requests. A task sends one or more at once, and gives the rates of one or two cells."""

from typing import NamedTuple

from benchmarks.same_gguf.engines import AT_ONCE, OtherWorkError, random_tokens

PREFILL_TOKENS, TURN_TOKENS, SHORT_PROMPT = 512, 256, 8
DECODED, DECODED_AT_ONCE = 32, 12


class Cell(NamedTuple):
    """A row of the table, and what one step of it computes."""

    name: str
    tokens: int
    sequences: int
    depth: int  # The tokens that are cached before a step. Several sequences share them.


class Task(NamedTuple):
    """A prompt of `new` tokens after a history, and its reply, in each of a number of slots."""

    depth: int
    new: int
    decoded: int
    slots: int = 1

    def run(self, engine, rng):
        """Tokens per second in each cell."""
        prefix = engine.prepare(self.depth)
        prompts = [prefix + random_tokens(rng, self.new) for _ in range(self.slots)]
        replies = engine.ask(prompts, 1 + self.decoded, computed=self.new)
        engine.settle()
        rates = {}
        if self.new > SHORT_PROMPT:
            rates[self.prefill] = self.new / (replies[0].first - replies[0].sent)
        if self.decoded:
            rates[self.decode] = self._decode_rate(replies)
        return rates

    @property
    def prefill(self):
        """The cell for its time to the first token."""
        name = f"{self.new} new tokens at depth {self.depth:,}"
        return Cell(name if self.depth else f"Prefill, {self.new} tokens", self.new, 1, self.depth)

    @property
    def decode(self):
        """The cell for its later tokens."""
        name = f"Decode at depth {self.depth:,}" if self.depth else "Decode"
        if self.slots > 1:
            name = f"Decode, {self.slots} at once on a shared prefix of {self.depth:,}"
        return Cell(name, self.slots, self.slots, self.depth + self.new + self.decoded // 2)

    def _decode_rate(self, replies):
        """The clock starts once every reply has begun, and earlier tokens do not count."""
        start = max(reply.first for reply in replies)
        end = max(reply.last for reply in replies)
        if min(reply.last for reply in replies) <= start:
            raise OtherWorkError("a reply had ended before every reply had begun")
        shares = sum((reply.last - start) / (reply.last - reply.first) for reply in replies)
        return self.decoded * shares / (end - start)


PREFILL = Task(0, PREFILL_TOKENS, 0)
DECODE = Task(0, SHORT_PROMPT, DECODED)


def turn(depth):
    """An agent's turn after a history."""
    return Task(depth, TURN_TOKENS, DECODED)


def shared(depth):
    """Requests that differ in their last token, so that their replies and their experts differ."""
    return Task(depth, 1, DECODED_AT_ONCE, AT_ONCE)
