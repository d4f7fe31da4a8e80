"""The model's tokenizer, exactly as its `tokenizer.json` has it, or else its `tiktoken.model`."""

import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from warmturn.chat.tokenizer_files import Files, load_pretrained, read_files
from warmturn.dialogue import well_formed
from warmturn.errors import ContextFullError

BREAK = "\udfff"  # in a prompt, where no token may span. It is no character, so no text has it.
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_BARS = re.compile("[|\N{FULLWIDTH VERTICAL LINE}]")
_LONG_CHARACTERS = 1 << 19  # tokenising takes some 300 bytes of memory for each
_PIECES = 8  # of that length, in which a longer text is counted


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a printable byte as itself, and the rest in order from U+0100."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    return {chr(b): b for b in printable} | {chr(0x100 + i): b for i, b in enumerate(others)}


class Tokenizer:
    """A model's tokenizer, which keeps a client's text apart from the template's control tokens."""

    def __init__(self, source: Path | Files, max_tokens: float = math.inf):
        """Takes a model's folder, or another tokenizer's `files`. A very long text of more than
        `max_tokens` is refused, and never tokenised whole."""
        self._max_tokens = max_tokens
        is_folder = isinstance(source, Path)
        files = read_files(source) if isinstance(source, Path) else source
        self.pretrained = load_pretrained(files, str(source) if is_folder else "the replica")
        # The folder may change while it is served, and a router must get what is in use.
        self._files = {name: text.encode() for name, text in files.items()}
        self.has_config = "tokenizer_config.json" in files
        self._backend = self.pretrained.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._added = self._backend.get_added_tokens_decoder()
        self.special_ids = {token_id for token_id, added in self._added.items() if added.special}
        decoder = self._backend.decoder
        kinds = json.dumps(json.loads(decoder.__getstate__())) if decoder else ""
        self._alphabet = _byte_level_alphabet() if '"ByteLevel"' in kinds else None
        self._token_texts: dict[int, str] = {}

    def files(self) -> Files:
        """The files from which an equal tokenizer can be made."""
        return {name: data.decode() for name, data in self._files.items()}

    def control_tokens(self, markup: str) -> set[str]:
        """The added tokens that are special, that look so, or that are part of the markup. Others
        are ordinary text, as Gemma's `<table>` and its runs of spaces are."""
        return {
            token.content
            for token in self._added.values()
            if token.content.strip()
            and (token.special or token.content in markup or _BARS.search(token.content))
        }

    def agrees_with(self, other: "Tokenizer") -> bool:
        """Whether ids mean the same to both. Either may have added tokens of its own."""
        ours, theirs = (each._backend.get_vocab(with_added_tokens=False) for each in (self, other))
        return bool(ours == theirs)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """Control tokens in the text are taken as such."""
        self.refuse_if_too_long(text := well_formed(text))
        return list(self._encodings([text], add_special_tokens)[0].ids)

    def encode_prompt(self, text: str) -> tuple[list[int], list[int]]:
        """The token ids of a rendered chat, and the offset in `text` at which each token ends."""
        self.refuse_if_too_long(text)
        first, *later = text.split(BREAK)
        # Some tokenizers add a space at the start of a text, so a line break is put there instead.
        encodings = self._encodings([first, *("\n" + piece for piece in later)], False)
        ids = encodings[0].ids
        ends = [end for _, end in encodings[0].offsets]
        start = len(first)
        for piece, encoding in zip(later, encodings[1:], strict=True):
            own = [start + end for _, end in encoding.offsets if end > 1]
            ids += encoding.ids[len(encoding) - len(own) :]
            ends += own
            start += len(BREAK) + len(piece)
        return ids, ends

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return str(self._backend.decode(list(ids), skip_special_tokens=skip_special_tokens))

    def decode_token(self, token_id: int) -> str:
        """The same for one token. It is remembered, since streaming needs it for every token."""
        if (text := self._token_texts.get(token_id)) is None:
            text = self._token_texts[token_id] = self.decode([token_id])
        return text

    def special_ids_in(self, text: str) -> set[int]:
        return self.special_ids.intersection(self.encode(text, False))

    def token_bytes(self, token_id: int, skip_special_tokens: bool = False) -> bytes:
        """What a token adds to the text, which may be part of a character."""
        piece: str = self._backend.id_to_token(token_id) or ""  # a model may pad its vocabulary
        if token_id in self._added and not _BYTE_TOKEN.fullmatch(piece):
            return b"" if skip_special_tokens and self._added[token_id].special else piece.encode()
        if self._alphabet and all(letter in self._alphabet for letter in piece):
            return bytes(self._alphabet[letter] for letter in piece)
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return piece.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()

    def refuse_if_too_long(self, text: str) -> None:
        if len(text) <= _LONG_CHARACTERS or self._max_tokens == math.inf:
            return
        count = 0
        size = _LONG_CHARACTERS // _PIECES
        for end in range(size, len(text) + size, size):
            count += len(self._encodings([text[end - size : end].replace(BREAK, "")], False)[0])
            if count > 1.01 * self._max_tokens:  # each cut can add a token or two
                tokens = count * len(text) // min(end, len(text))
                detail = f"the prompt has about {tokens} tokens."
                raise ContextFullError(tokens, int(self._max_tokens), detail)

    def _encodings(self, texts: list[str], add_special_tokens: bool) -> list[Any]:
        """Unlike the backend's `encode`, this lets other threads run."""
        return list(self._backend.encode_batch(texts, add_special_tokens=add_special_tokens))
