"""Makes a Hugging Face tokenizer's files from a GGUF file's vocabulary."""

import json
from typing import Any

from gguf import TokenType

from warmturn.errors import SetupError
from warmturn.model.gguf.header import Metadata
from warmturn.model.settings import Settings

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # It stands for a space in SentencePiece.
_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_letters(digits: str, marks: str = "") -> str:
    """A pattern like Llama 3's, for which any run of letters is one word."""
    letters = rf"\p{{L}}{marks}"
    return rf"{_SUFFIX}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: str, suffix: str, line_ends: str, but: str = "") -> str:
    """A pattern like GPT-4o's, which also splits a word where lower case turns to upper."""
    upper = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{but}]"
    lower = rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{but}]"
    words = rf"{_LEAD}{upper}*{lower}+{suffix}|{_LEAD}{upper}+{lower}*{suffix}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[{line_ends}]*|{_SPACES}"


_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_LLAMA3 = ("llama3", "llama-v3", "llama-bpe", "falcon3", "lfm2")
_TEKKEN = ("tekken", "pixtral")
_QWEN2 = ("qwen2", "deepseek-r1-qwen")
# A file names its pre-tokenizer, which splits text by these patterns in turn.
_PATTERNS = {
    **dict.fromkeys(
        (*_LLAMA3, "dbrx", "smaug-bpe", "glm4", "chatglm-bpe"), (_by_letters(_THREE_DIGITS),)
    ),
    **dict.fromkeys(_QWEN2, (_by_letters(_DIGIT),)),
    "qwen35": (_by_letters(_DIGIT, r"\p{M}"),),
    **dict.fromkeys(("gpt-2", "phi-2", "granite-docling"), (_GPT2,)),
    **dict.fromkeys(("smollm", "refact", "starcoder"), (_DIGIT, _GPT2)),
    **dict.fromkeys(_TEKKEN, (_by_case(_DIGIT, "", r"\r\n/"),)),
    **dict.fromkeys(("gpt-4o", "minimax-m2"), (_by_case(_THREE_DIGITS, f"{_SUFFIX}?", r"\r\n/"),)),
    "kimi-k2": (r"\p{Han}+|" + _by_case(_THREE_DIGITS, f"{_SUFFIX}?", r"\r\n", r"&&[^\p{Han}]"),),
    "deepseek-v3": (
        _THREE_DIGITS,
        "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|"
        + _SPACES,
    ),
}
# These look a word up before any merges. SmolLM3's, which is called `smaug-bpe`, does so as the
# original, though not in llama.cpp.
_TAKES_WHOLE_WORDS = (*_LLAMA3, *_TEKKEN, "glm4", "smaug-bpe", "kimi-k2")
_BEGINS_WITH_BOS = (*_LLAMA3, *_TEKKEN)  # Unless the file says otherwise.
_COMPOSES_ACCENTS = (*_QWEN2, "qwen35", "minimax-m2")  # Their own tokenizers normalise to NFC.
_ADDED = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
_PHI3_KEEPS_SPACES_AFTER = ("<unk>", "<s>", "<|endoftext|>")
# A file often names only one of the tokens that end a reply. Gemma 3's and Phi-3's do not name the
# end of a turn. So llama.cpp knows them by their text.
_ENDS = {
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
    *("<|return|>", "<|call|>", "<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"),
    *("[EOS]", "[EOT]"),
}


def end_ids(metadata: Metadata) -> list[int]:
    """The tokens that end a reply."""
    stated = (metadata.get(f"tokenizer.ggml.{each}_token_id") for each in ("eos", "eot", "eom"))
    kinds = metadata.get("tokenizer.ggml.token_type") or ()
    tokens = enumerate(zip(metadata["tokenizer.ggml.tokens"], kinds, strict=False))
    known = {token: at for at, (token, kind) in tokens if token in _ENDS and kind in _ADDED}
    if "<|call|>" in known:  # In gpt-oss `<|end|>` only closes one message of a reply.
        known.pop("<|end|>", None)
    return sorted({*known.values(), *(each for each in stated if each is not None)})


def tokenizer_files(metadata: Metadata) -> dict[str, str]:
    """The text of each file, by its name."""
    own = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    tokens: list[str] = own["tokens"]
    named = {
        f"{name}_token": tokens[own[f"{key}_token_id"]]
        for name, key in (("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding"))
        if own.get(f"{key}_token_id", len(tokens)) < len(tokens)
    }
    files = {
        "tokenizer.json": json.dumps(_tokenizer(own, named)),
        "tokenizer_config.json": json.dumps(named | {"clean_up_tokenization_spaces": False}),
    }
    if template := metadata.get("tokenizer.chat_template"):
        files["chat_template.jinja"] = template
    if template := metadata.get("tokenizer.chat_template.tool_use"):
        files["additional_chat_templates/tool_use.jinja"] = template
    return files


def _tokenizer(own: Metadata, named: dict[str, str]) -> Settings:
    tokens: list[str] = own["tokens"]
    kinds: list[int] = own.get("token_type") or [TokenType.NORMAL] * len(tokens)
    is_byte_level = own["model"] == "gpt2"
    if is_byte_level:
        parts = _byte_level(own)
    elif own["model"] in ("llama", "gemma4"):
        parts = _sentencepiece(own, kinds)
    else:
        raise SetupError(f"the tokenizer model {own['model']!r} is not supported")
    # Ids that only pad the embedding have no text, as in the original.
    vocabulary = {
        token: token_id
        for token_id, token in reversed(list(enumerate(tokens)))
        if not (kinds[token_id] == TokenType.UNUSED and token == f"[PAD{token_id}]")
    }
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": token_id, "content": token, "special": kind != TokenType.USER_DEFINED, **flags}
        for token_id, (token, kind) in enumerate(zip(tokens, kinds, strict=True))
        if kind in _ADDED and vocabulary[token] == token_id
    ]
    if own.get("general.architecture") == "phi3" and not is_byte_level:
        for each in added:  # No file says that these swallow the white space that follows them.
            each["rstrip"] = each["content"] not in _PHI3_KEEPS_SPACES_AFTER
    parts["model"] |= {"type": "BPE", "vocab": vocabulary}
    adds_bos = own.get("add_bos_token", not is_byte_level or own.get("pre") in _BEGINS_WITH_BOS)
    if adds_bos and "bos_token" in named:
        parts["post_processor"] = _beginning_with(named["bos_token"], own["bos_token_id"])
    return {"version": "1.0", "added_tokens": added, **parts}


def _byte_level(own: Metadata) -> Settings:
    if (name := own.get("pre")) not in _PATTERNS:
        raise SetupError(
            f"the pre-tokenizer {name!r} is not supported; these are: {', '.join(_PATTERNS)}"
        )
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in _PATTERNS[name]
    ]
    options = {"add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    as_bytes = {"type": "ByteLevel", **options}
    return {
        "normalizer": {"type": "NFC"}
        if own.get("normalizer.nfc", name in _COMPOSES_ACCENTS)
        else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, as_bytes]},
        "decoder": as_bytes,
        "model": {"merges": _listed_merges(own), "ignore_merges": name in _TAKES_WHOLE_WORDS},
    }


def _sentencepiece(own: Metadata, kinds: list[int]) -> Settings:
    adds_space = own.get("add_space_prefix", own["model"] == "llama")
    decoders: list[Settings] = [
        {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    normalizers: list[Settings] = [
        {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
    ]
    if adds_space:  # As in SentencePiece and llama.cpp, it goes before each run of ordinary text.
        normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    merges = _listed_merges(own) if "merges" in own else _merges_by_score(own, kinds)
    return {
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"merges": merges, "byte_fallback": True, "fuse_unk": True},
    }


def _listed_merges(own: Metadata) -> list[tuple[str, str]]:
    """The file has each pair with a space between."""
    splits = ((merge, merge.index(" ", 1)) for merge in own.get("merges", ()))
    return [(merge[:at], merge[at + 1 :]) for merge, at in splits]


def _merges_by_score(own: Metadata, kinds: list[int]) -> list[tuple[str, str]]:
    """SentencePiece joins whichever neighbours make the token with the best score."""
    scored = zip(own["tokens"], own["scores"], kinds, strict=True)
    scores = {token: score for token, score, kind in scored if kind == TokenType.NORMAL}
    return [
        (token[:at], token[at:])
        for token in sorted(scores, key=lambda token: -scores[token])
        for at in range(1, len(token))
        if token[:at] in scores and token[at:] in scores
    ]


def _beginning_with(token: str, token_id: int) -> Settings:
    first: dict[str, Any] = {"SpecialToken": {"id": token, "type_id": 0}}
    text, second_text = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [first, text],
        "pair": [first, text, first, second_text],
        "special_tokens": {token: {"id": token, "ids": [token_id], "tokens": [token]}},
    }
