"""A text in remembered pieces has the tokens that it has whole."""

from functools import cache
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer as Backend
from tokenizers import models, normalizers, trainers

from tests.support.models import SMOLLM2
from warmturn.chat.tokenizer import Tokenizer
from warmturn.model.source import Source
from warmturn.router.tokenizer_cache import TokenizerCache

PROSE = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text()
PARTS = [" ", "\n", "7", "a", "ab", "é", "日本語", "🙂", "<|im_start|>", "=", PROSE[:700]]


@cache
def encoder(kind):
    if kind == "byte_level":
        return Tokenizer(Source(SMOLLM2).folder).encode_prompt
    backend = Backend(models.BPE(unk_token="?"))  # as Llama 2's, which does not split into words
    spaces = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    backend.normalizer = normalizers.Sequence(spaces)
    trainer = trainers.BpeTrainer(vocab_size=900, special_tokens=["?", "<|im_start|>"])
    backend.train_from_iterator([*PROSE.splitlines(), *(part * 9 for part in PARTS)], trainer)

    def encode(text):
        encoding = backend.encode(text)
        return encoding.ids, [end for _, end in encoding.offsets]

    return encode


@pytest.mark.parametrize("kind", ["byte_level", "sentencepiece"])
@settings(max_examples=60)
@given(st.lists(st.tuples(st.sampled_from(PARTS), st.integers(1, 1500)), max_size=12))
def test_same_tokens_even_where_long_runs_cross_seams(kind, runs):
    text = "".join(part * max(1, count // len(part)) for part, count in runs)
    assert TokenizerCache(encoder(kind), 1 << 20).with_ends(text, None) == encoder(kind)(text)


def test_history_is_tokenised_once_for_each_salt_and_within_a_bound():
    lengths = []
    pieces = TokenizerCache(
        lambda text: lengths.append(len(text)) or encoder("byte_level")(text), 200_000
    )

    def cost(text, salt=None):
        lengths.clear()
        pieces.ids(text, salt)
        return sum(lengths)

    assert cost(PROSE) > len(PROSE)
    assert cost(PROSE + "And so on.") < 2500
    for salt in "abcdefgh":
        assert cost(PROSE, salt) > len(PROSE)
    assert cost(PROSE) > len(PROSE)
