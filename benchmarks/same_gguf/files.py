"""The GGUF files that the servers run."""

from dataclasses import dataclass
from pathlib import Path

from benchmarks import models

MODELS = ("smollm2-1.7b", "smollm3-3b", models.HYBRID_MOE)
KINDS = ("Q4_K_M", "Q8_0")


@dataclass(frozen=True)
class File:
    """A model in one of llama-quantize's formats."""

    model: str
    kind: str
    path: Path
    context_tokens: int

    def depths(self, arguments):
        """The chosen lengths of history that the model allows, from the shortest."""
        depths = {*arguments.depths, arguments.shared_prefix}
        return sorted(depth for depth in depths if depth < self.context_tokens)


def chosen(arguments):
    """Makes each file if the work folder lacks it."""
    for model in arguments.models:
        for kind in arguments.kinds:
            if model != models.HYBRID_MOE or kind == "Q4_K_M":
                path = models.quantised_gguf(arguments.llama_cpp, model, arguments.work, kind)
                metadata, _ = models.gguf_header(path)
                context_tokens = metadata[f"{metadata['general.architecture']}.context_length"]
                yield File(model, kind, path, context_tokens)
