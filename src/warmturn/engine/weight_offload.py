"""Chooses the layers whose weights are offloaded, as vLLM's options say. On a CPU they stay in a
mapped file, and on a GPU in pinned host memory."""

import json
import logging
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from xxhash import xxh3_128

from warmturn.engine.models import ModelSpec
from warmturn.engine.options import EngineOptions
from warmturn.kernels.mapped import MappedWeights
from warmturn.kernels.ops import Matmul, Matrix, Program
from warmturn.kernels.weight_cache import WeightCache
from warmturn.model.decoder import Layer
from warmturn.model.fingerprint import fingerprint
from warmturn.model.read_ahead import with_read_ahead
from warmturn.sizes import format_size, parse_size

log = logging.getLogger(__name__)

_DEFAULT_CACHE_BYTES = 64 << 30


@dataclass(frozen=True)
class WeightOffload:
    """A model's offloaded layers, of which there may be none."""

    model: ModelSpec
    options: EngineOptions

    @property
    def layers(self) -> list[Layer]:
        """The last layers of each group, or else the first layers up to `--cpu-offload-gb`."""
        layers = self.model.recording.layers
        if group := self.options.offload_group_size:
            first = group - self.options.offload_num_in_group
            return [layer for index, layer in enumerate(layers) if index % group >= first]
        chosen = []
        wanted_bytes = self.options.cpu_offload_gb * 2**30
        for layer in layers:
            if wanted_bytes > 0:
                chosen.append(layer)
                wanted_bytes -= layer.weight_bytes
        return chosen

    @property
    def size_bytes(self) -> int:
        return sum(layer.weight_bytes for layer in self.layers)

    def pinned_bytes(self, packed_bytes: Callable[[Matrix], int]) -> int:
        """The host memory that the weights take instead of a GPU's, given each matrix's size."""
        return sum(packed_bytes(each) for layer in self._matrices() for each in layer)

    def buffer_bytes(self, packed_bytes: Callable[[Matrix], int]) -> int:
        """The memory of a GPU that `prefetch` copies layers into."""
        sizes = [sum(map(packed_bytes, layer)) for layer in self._matrices()]
        buffers = min(len(sizes), self._prefetch_step + 1) if self._prefetch_step else 0
        return buffers * max(sizes, default=0)

    def program(self) -> Program:
        """The model's program, with any reading ahead."""
        program = self.model.recording.program
        if not self.options.prefetches_weights:
            return program
        return with_read_ahead(program, self.layers, self.options.offload_prefetch_step)

    def mapped_weights(self) -> MappedWeights | None:
        if not self.layers:
            return None
        return MappedWeights(
            self._matrices(), self.size_bytes, self._identity(), self._cache(), self._prefetch_step
        )

    def describe(self, is_pinned: bool) -> None:
        """Logs what is offloaded, if anything was to be."""
        if self.options.offloads_weights:
            log.info(
                "Offloaded weights: %s in %d of %d layers, %s%s",
                format_size(self.size_bytes),
                len(self.layers),
                len(self.model.recording.layers),
                "kept in pinned host memory" if is_pinned else f"mapped from {self._cache().path}",
                " and read ahead" if self.options.prefetches_weights else "",
            )

    @property
    def _prefetch_step(self) -> int:
        return self.options.offload_prefetch_step if self.options.prefetches_weights else 0

    def _matrices(self) -> tuple[tuple[Matrix, ...], ...]:
        """Each offloaded layer's matrices. One that several layers share stays resident."""
        recording = self.model.recording
        by_layer = {}
        for layer in recording.layers:
            ops = (recording.program.ops[index] for index in layer.ops)
            by_layer[layer] = dict.fromkeys(op.weight for op in ops if isinstance(op, Matmul))
        users = Counter(matrix for matrices in by_layer.values() for matrix in matrices)
        own = (tuple(each for each in by_layer[layer] if users[each] == 1) for layer in self.layers)
        return tuple(filter(None, own))

    def _cache(self) -> WeightCache:
        options = self.options
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "warmturn"
        parent = Path(options.weight_cache_dir or default).expanduser()
        if options.weight_cache is None:
            return WeightCache(parent, max(_DEFAULT_CACHE_BYTES, self.size_bytes))
        return WeightCache(parent, parse_size(options.weight_cache))

    def _identity(self) -> str:
        """The checkpoint's files count by their status, so that a second start need not read them.
        Any write to a file changes its ctime, which no program can set back."""
        model = self.model
        found = [path.stat() for path in model.files]
        files = [(each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in found]
        config = fingerprint(model.source.folder, [], "", *model.config.variants).hex()
        layers = [model.recording.layers.index(layer) for layer in self.layers]
        return json.dumps([_code_digest(), config, files, model.quantization, layers])


def _code_digest() -> str:
    """Of the code that reads and packs weights, which an upgrade or an edit may change."""
    digest = xxh3_128()
    for package in ("kernels", "model"):
        for path in sorted((Path(__file__).parents[1] / package).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
