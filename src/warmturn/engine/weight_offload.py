"""Chooses the layers whose weights stay in a mapped file, as vLLM's offload options say."""

import json
import logging
import os
from dataclasses import dataclass
from pathlib import Path

from xxhash import xxh3_128

from warmturn.engine.models import ModelSpec
from warmturn.engine.options import EngineOptions
from warmturn.kernels.mapped import MappedWeights
from warmturn.kernels.ops import Matmul, Program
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

    def program(self) -> Program:
        """The model's program, with any reading ahead."""
        program = self.model.recording.program
        if not self.options.prefetches_weights:
            return program
        return with_read_ahead(program, self.layers, self.options.offload_prefetch_step)

    def mapped_weights(self) -> MappedWeights | None:
        if not self.layers:
            return None
        all_ops = self.model.recording.program.ops
        ops = [all_ops[index] for layer in self.layers for index in layer.ops]
        matrices = tuple(dict.fromkeys(op.weight for op in ops if isinstance(op, Matmul)))
        return MappedWeights(
            matrices,
            self.size_bytes,
            self._identity(),
            self._cache(),
            self.options.prefetches_weights,
        )

    def describe(self) -> None:
        """Logs what is offloaded, if anything was to be."""
        if self.options.offloads_weights:
            log.info(
                "Offloaded weights: %s in %d of %d layers, mapped from %s%s",
                format_size(self.size_bytes),
                len(self.layers),
                len(self.model.recording.layers),
                self._cache().path,
                " and read ahead" if self.options.prefetches_weights else "",
            )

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
