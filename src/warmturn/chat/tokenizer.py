"""The model's tokenizer, exactly as its `tokenizer.json` has it, or else its `tiktoken.model`."""

import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerFast

from warmturn.chat.tiktoken import RANKS, read_tiktoken
from warmturn.errors import ContextFullError, RequestError, SetupError

FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", "config.json", RANKS),
)
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_LONG_CHARACTERS = 1 << 19  # tokenising takes some 300 bytes of memory for each
_PIECES = 8  # of that length, in which a longer text is counted


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a printable byte as itself, and the rest in order from U+0100."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = sorted(set(range(256)) - set(printable))
    return {chr(b): b for b in printable} | {chr(0x100 + i): b for i, b in enumerate(others)}


class Tokenizer:
    def __init__(self, folder: Path, max_tokens: float = math.inf):
        """A very long text of more than `max_tokens` is refused, and never tokenised whole."""
        self._folder, self._max_tokens = folder, max_tokens
        has_json = (folder / "tokenizer.json").is_file()
        if not (has_json or (folder / RANKS).is_file()):
            raise SetupError(f"{folder} has no tokenizer.json")
        try:
            # With a vocab_file, transformers would convert it again, by another model's pattern.
            given: dict[str, Any] = (
                {} if has_json else {"tokenizer_object": read_tiktoken(folder), "vocab_file": ""}
            )
            self.pretrained = PreTrainedTokenizerFast.from_pretrained(
                folder, local_files_only=True, **given
            )
            if (
                not self.pretrained.chat_template
                and (path := folder / "chat_template.json").exists()
            ):
                self.pretrained.chat_template = json.loads(path.read_bytes())["chat_template"]
        except Exception as error:  # the tokenizers library raises plain exceptions
            raise SetupError(f"cannot load the tokenizer in {folder}: {error}") from error
        self._backend = self.pretrained.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._added = self._backend.get_added_tokens_decoder()
        self.special_ids = {token_id for token_id, added in self._added.items() if added.special}
        decoder = self._backend.decoder
        kinds = json.dumps(json.loads(decoder.__getstate__())) if decoder else ""
        self._alphabet = _byte_level_alphabet() if '"ByteLevel"' in kinds else None

    def files(self) -> dict[str, str]:
        """All that it takes to make another like it."""
        paths = (self._folder / name for name in FILES)
        return {path.name: path.read_text("utf-8") for path in paths if path.is_file()}

    def agrees_with(self, other: "Tokenizer") -> bool:
        """Whether ids mean the same to both. Either may have added tokens of its own."""
        ours, theirs = (each._backend.get_vocab(with_added_tokens=False) for each in (self, other))
        return bool(ours == theirs)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return list(self._encoding(text, add_special_tokens).ids)

    def encode_with_ends(self, text: str, add_special_tokens: bool) -> tuple[list[int], list[int]]:
        """Token ids, and the offset in `text` at which each token ends."""
        encoding = self._encoding(text, add_special_tokens)
        return encoding.ids, [end for _, end in encoding.offsets]

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return str(self._backend.decode(list(ids), skip_special_tokens=skip_special_tokens))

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

    def _encoding(self, text: str, add_special_tokens: bool) -> Any:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"the text is not valid Unicode: {error.reason}") from error
        if len(text) > _LONG_CHARACTERS:
            self._refuse_if_too_long(text)
        # Unlike `encode`, this lets other threads run.
        (encoding,) = self._backend.encode_batch([text], add_special_tokens=add_special_tokens)
        return encoding

    def _refuse_if_too_long(self, text: str) -> None:
        count, size = 0, _LONG_CHARACTERS // _PIECES
        for end in range(size, len(text) + size, size):
            count += len(self.encode(text[end - size : end], False))
            if count > 1.01 * self._max_tokens:  # each cut can add a token or two
                tokens = count * len(text) // min(end, len(text))
                detail = f"the prompt has about {tokens} tokens."
                raise ContextFullError(tokens, int(self._max_tokens), detail)
