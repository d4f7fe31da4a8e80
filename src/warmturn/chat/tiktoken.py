"""Reads the tokenizer of Kimi models, which publish tiktoken's ranks and code to go with them."""

import base64
import json
from pathlib import Path

from tokenizers import AddedToken, Tokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter

RANKS = "tiktoken.model"

_CLASS = "tokenization_kimi.TikTokenTokenizer"
_ADDED_TOKENS = 258  # that follow the ranks, named or not

# No file but the code has the pattern that splits text. It keeps Han characters out of words.
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_PATTERN = (
    rf"\p{{Han}}+|{_LEAD}{_UPPER}*{_LOWER}+{_SUFFIX}|{_LEAD}{_UPPER}+{_LOWER}*{_SUFFIX}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class _Converter(TikTokenConverter):
    """Converts a tiktoken vocabulary to a `tokenizers` tokenizer, without tiktoken."""

    @staticmethod
    def load_tiktoken_bpe(tiktoken_url: str) -> dict[bytes, int]:
        """tiktoken's own reader would be a dependency, and keeps a copy by the file's path."""
        pairs = (line.split() for line in Path(tiktoken_url).read_bytes().splitlines() if line)
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in pairs}
        if sorted(ranks.values()) != list(range(len(ranks))):
            raise ValueError(f"{RANKS} has gaps in its ranks")
        return ranks


def read_tiktoken(folder: Path) -> Tokenizer:
    config = json.loads((folder / "tokenizer_config.json").read_bytes())
    if _CLASS not in json.dumps(config.get("auto_map")):
        raise ValueError(f"without tokenizer.json, {RANKS} is read only for {_CLASS}")
    converter = _Converter(str(folder / RANKS), _PATTERN)  # type: ignore[no-untyped-call]
    tokenizer: Tokenizer = converter.converted()
    first = tokenizer.get_vocab_size()
    named = config.get("added_tokens_decoder", {})
    ids = range(first, first + _ADDED_TOKENS)
    if stray := [key for key in named if int(key) not in ids]:
        raise ValueError(f"added token {stray[0]} does not follow the {first} ranks of {RANKS}")
    added = [named.get(str(i), {"content": f"<|reserved_token_{i}|>"}) for i in ids]
    tokenizer.add_tokens(
        [AddedToken(t["content"], special=t.get("special", False), normalized=False) for t in added]
    )
    return tokenizer
