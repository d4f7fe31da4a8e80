import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, normalizers
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast

from tests.support import models
from warmturn.chat.text import StopStrings, TextStream
from warmturn.chat.tokenizer import Tokenizer
from warmturn.model.source import Source
from warmturn.request import Sampling

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
TEXT = st.text("ab é日😀\n", max_size=30)


@pytest.fixture(scope="module", params=["byte level", "byte fallback"])
def tokenizer(request, tmp_path_factory):
    if request.param == "byte level":
        return Tokenizer(Source(models.SMOLLM2).folder)
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + [SPACE, "a", "b", "ab", SPACE + "a"]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    backend = Backend(BPE(vocab, [("a", "b"), (SPACE, "a")], byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", SPACE)
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    folder = tmp_path_factory.mktemp("tokenizer")
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
    return Tokenizer(folder)


def stream(tokenizer, ids, context="b", **options):
    sampling = Sampling(**options)
    text, stops = TextStream(tokenizer, sampling, tokenizer.encode(context)), StopStrings(sampling)
    pieces = [stops.filter(text.push(token_id)) for token_id in ids]
    return [*pieces, stops.filter(text.flush()) + stops.flush()]


@given(text=TEXT, context=TEXT)
@example(text="日", context="😀é")
def test_stream_never_splits_a_character(tokenizer, text, context):
    assert "".join(stream(tokenizer, tokenizer.encode(text), "b" + context)) == text


@given(text=TEXT)
def test_token_bytes_spell_the_text(tokenizer, text):
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(text))) == text.encode()


@given(text=TEXT, stop=st.text("ab é", min_size=1, max_size=3), include=st.booleans())
def test_nothing_past_a_stop_string_is_streamed(tokenizer, text, stop, include):
    pieces = stream(
        tokenizer, tokenizer.encode(text), stop=stop, include_stop_str_in_output=include
    )
    before, found, _ = text.partition(stop)
    assert "".join(pieces) == before + found * include


def test_text_is_not_held_longer_than_it_must_be(tokenizer):
    ids = tokenizer.encode("😀")
    assert stream(tokenizer, ids) == [""] * (len(ids) - 1) + ["😀", ""]


def test_unfinished_character_is_flushed_as_a_replacement(tokenizer):
    text = "".join(stream(tokenizer, tokenizer.encode("a😀")[:-1]))
    assert text.rstrip("\N{REPLACEMENT CHARACTER}") == "a" != text
