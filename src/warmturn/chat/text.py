"""Turns generated tokens into text that is safe to stream."""

from collections.abc import Sequence

from warmturn.chat.tokenizer import Tokenizer
from warmturn.request import Sampling

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_CHARACTER_TOKENS = 4  # the most that one character spans


class TextStream:
    """Decodes tokens one by one, and holds back part of a character."""

    def __init__(
        self, tokenizer: Tokenizer, sampling: Sampling, prompt: Sequence[int], markers: str = ""
    ):
        """Special tokens among the markers are never skipped."""
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_ids if sampling.skip_special_tokens else set()
        if markers:
            self._skipped = self._skipped - tokenizer.special_ids_in(markers)
        # The latest tokens, which are decoded together. The prompt's decide whether a leading
        # space shows; they must begin with a whole character, or they can spoil those that follow.
        self._ids = [each for each in prompt[-_CHARACTER_TOKENS:] if each not in self._skipped]
        while tokenizer.decode(self._ids).startswith(_INCOMPLETE):
            del self._ids[0]
        self._settled = len(self._ids)  # how many of them end on a whole character
        self._seen = len(tokenizer.decode(self._ids))  # how much of their text has been taken

    def push(self, token_id: int) -> str:
        """Returns the text that the token completes."""
        if token_id in self._skipped:
            return ""
        self._ids.append(token_id)
        text = self._tokenizer.decode(self._ids)
        whole = text.rstrip(_INCOMPLETE)
        new = whole[self._seen :]
        if new and whole == text:
            del self._ids[: self._settled]
            self._settled = len(self._ids)
            is_alone = self._settled == 1
            tokenizer = self._tokenizer
            self._seen = len(
                tokenizer.decode_token(token_id) if is_alone else tokenizer.decode(self._ids)
            )
        else:
            self._seen = max(self._seen, len(whole))
        return new

    def flush(self) -> str:
        return self._tokenizer.decode(self._ids)[self._seen :]


class StopStrings:
    """Cuts a text at the first stop string, and holds back what may be the start of one."""

    def __init__(self, sampling: Sampling):
        self._stops = sampling.stop
        self._includes_stop = sampling.include_stop_str_in_output
        self._held = ""
        self.are_active = True  # they are not until `min_tokens` is reached
        self.found: str | None = None
        self.may_have_begun = False  # in the last text that was filtered

    def filter(self, new: str) -> str:
        if self.found:
            return ""
        text = self._held + new
        stops = self._stops
        found = [(at + len(s), at) for s in stops if self.are_active and (at := text.find(s)) >= 0]
        if found:
            end, start = min(found)
            self._held = ""
            self.found = text[start:end]
            return text[: end if self._includes_stop else start]
        keep = min((_possible_start(text, stop) for stop in stops), default=len(text))
        self.may_have_begun = len(self._held) <= keep < len(text)
        self._held = text[keep:]
        return text[:keep]

    def flush(self) -> str:
        return self._held


def _possible_start(text: str, stop: str) -> int:
    """Where the longest ending of `text` begins that more text could make into `stop`."""
    starts = range(max(0, len(text) - len(stop) + 1), len(text))
    return next((at for at in starts if stop.startswith(text[at:])), len(text))
