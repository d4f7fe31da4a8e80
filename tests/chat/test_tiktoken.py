"""Kimi's tokenizer, against tiktoken on a small vocabulary."""

import base64
import json
import sys
from collections import Counter
from itertools import count, islice

import pytest
import tiktoken
from hypothesis import example, given
from hypothesis import strategies as st

from warmturn.chat.template import ChatTemplate
from warmturn.chat.tokenizer import Tokenizer
from warmturn.dialogue import Dialogue, Message
from warmturn.errors import SetupError
from warmturn.router.renderers import ExactRenderer

PATTERN = "|".join(  # as the checkpoint's code gives it to tiktoken
    [
        r"[\p{Han}]+",
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*"
        r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+"
        r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"\p{N}{1,3}",
        r" ?[^\s\p{L}\p{N}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    ]
)
SAMPLE = "It's 12345 camelCase HTTPServer, WE'LL see中文和かな字。 é e\u0301!\r\n\n  \t😀/\n"
# Runs of bytes from anywhere in the sample, so that a wrong split gives other tokens.
DATA = SAMPLE.encode()
RUNS = Counter(DATA[at : at + size] for size in range(2, 9) for at in range(len(DATA) - size + 1))
RANKS = dict(zip([*(bytes([byte]) for byte in range(256)), *RUNS], count()))
FIRST = len(RANKS)
NAMED = {0: "[BOS]", 1: "[EOS]", 2: "<|im_end|>", 4: "<|tool_call_begin|>", 255: "[PAD]"}
ADDED = {NAMED.get(i, f"<|reserved_token_{FIRST + i}|>"): FIRST + i for i in range(258)}
ORACLE = tiktoken.Encoding("kimi", pat_str=PATTERN, mergeable_ranks=RANKS, special_tokens=ADDED)
CONFIG = {
    "added_tokens_decoder": {
        FIRST + i: {"content": name, "special": "tool" not in name, "normalized": False}
        for i, name in NAMED.items()
    },
    "additional_special_tokens": ["<|im_end|>"],
    "bos_token": "[BOS]",
    "eos_token": "[EOS]",
    "pad_token": "[PAD]",
    "tokenizer_class": "TikTokenTokenizer",
    "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
}
SLICES = st.builds(lambda at, size: SAMPLE[at : at + size], *[st.integers(0, len(SAMPLE))] * 2)
TEXTS = st.lists(SLICES | st.sampled_from(list(islice(ADDED, 6)))).map("".join)


def save(folder, ranks=RANKS, **config):
    lines = [b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in ranks.items()]
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    (folder / "tokenizer_config.json").write_text(json.dumps(CONFIG | config))
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}<|im_end|>")
    (folder / "tokenization_kimi.py").write_text("raise SystemExit")
    return folder


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in ("tiktoken", "tiktoken.load"):  # users do not have it
            patch.setitem(sys.modules, name, None)
        return Tokenizer(save(tmp_path_factory.mktemp("kimi")))


@given(text=TEXTS)
@example(text=SAMPLE + "".join(ADDED))
def test_tokens_are_those_of_tiktoken(tokenizer, text):
    ids = tokenizer.encode(text)
    assert ids == ORACLE.encode(text, allowed_special="all")
    assert tokenizer.decode(ids) == text
    assert b"".join(map(tokenizer.token_bytes, ids)) == text.encode()


def test_config_says_which_tokens_are_special(tokenizer):
    assert tokenizer.special_ids == {FIRST + i for i in (0, 1, 2, 255)}
    assert tokenizer.pretrained.eos_token_id == FIRST + 1


def test_replica_and_its_router_render_alike(tokenizer):
    dialogue = Dialogue((Message("user", SAMPLE),))
    router = ExactRenderer.of_replica(
        {"files": tokenizer.files(), "chat_template": None}, None, 1 << 20
    )
    expected = [*ORACLE.encode(SAMPLE), FIRST + 2]
    assert ChatTemplate(tokenizer).render(dialogue).token_ids == expected
    assert router.chat(dialogue, None)[0].tolist() == expected


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        ({"auto_map": {"AutoTokenizer": ["other.Tokenizer", None]}}, "only for tokenization_kimi"),
        ({"ranks": dict(islice(RANKS.items(), 1, None))}, "gaps"),
        ({"ranks": dict(islice(RANKS.items(), 300))}, "does not follow the 300 ranks"),
    ],
)
def test_ranks_that_may_be_read_wrongly_are_refused(tmp_path, damage, named):
    with pytest.raises(SetupError, match=named):
        Tokenizer(save(tmp_path, **damage))
