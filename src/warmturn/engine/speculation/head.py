"""What the engine needs to know of a head, which is a drafter that takes the model's hidden states.

Each kind of head is one file, with a subclass of `Head` and a `Proposer`. `methods.py` lists
them, and `config.py` has the names of their methods.
"""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import TYPE_CHECKING

from warmturn.engine.speculation.config import SpeculativeConfig
from warmturn.engine.speculation.proposer import Proposer
from warmturn.kernels.ops import Program
from warmturn.kernels.step import Ints
from warmturn.model.attention import AttentionLayer
from warmturn.model.decoder import Decoder, Recording, Taps, record
from warmturn.model.weights import Weights

if TYPE_CHECKING:
    from warmturn.engine.speculation.head_cache import HeadCache

# A model that has only full KV may reread this many tokens in a step, for all its sequences.
MOST_GAP_TOKENS = 64


class Head(ABC):
    """A head's layers, and how it drafts.

    Its program is given a row for each token. That row begins with the hidden states that `taps`
    names, and any further columns are zeros.
    """

    token_ids: Ints | None = None  # The token of each logit, if it has only some of them.
    second_program: Program | None = None  # One more that it runs, with a row for each sequence.
    program: Program  # This and the next three are set by `record`.
    tapped_width: int  # of the model's hidden states
    keeps_hidden: bool  # Its checkpoints hold the hidden states of the token before them.
    most_gap_tokens: int  # It can resume this many tokens before the model.

    def __init__(self, decoder: Decoder, taps: Taps):
        self.decoder = decoder
        self.taps = taps

    @property
    def draft_rows(self) -> int:
        """How many tokens it runs at once to begin a draft."""
        return 1

    def record(self, weights: Weights, tied: bool, model: Recording) -> Recording:
        """Lays the head's state out so that it can resume wherever the model can.

        A model with recurrent layers resumes only at checkpoints, and the head takes the same ones.
        Any other model may resume at any token, so the head must keep only full KV.
        """
        decoder = self.decoder
        is_recurrent = model.layout.recurrent_bytes > 0
        if not is_recurrent:
            decoder = _without_windows(decoder)
        self.tapped_width = model.program.hidden.width
        self.keeps_hidden = is_recurrent and self.taps.shift > 0
        self.most_gap_tokens = 0 if model.layout.has_checkpoints else MOST_GAP_TOKENS
        kept_floats = self.tapped_width if self.keeps_hidden else 0
        kv_dtype = model.program.kv_format.dtype
        recording = record(decoder, weights, tied, kv_dtype, kept_floats=kept_floats)
        self.program = recording.program
        return recording

    @abstractmethod
    def make_proposer(self, cache: "HeadCache", config: SpeculativeConfig) -> Proposer: ...


def _without_windows(decoder: Decoder) -> Decoder:
    """The same decoder, but its sliding layers keep all their KV."""
    mixers = tuple(
        replace(mixer, window=0, reach=mixer.window) if isinstance(mixer, AttentionLayer) else mixer
        for mixer in decoder.mixers
    )
    return replace(decoder, mixers=mixers)
