"""KL divergence from an unquantised model, on the tokens that llama-perplexity scores."""

import re
import subprocess
import sys
from contextlib import closing
from pydoc_data.topics import topics

import numpy as np

from warmturn.engine.options import EngineOptions
from warmturn.engine.scheduler import Scheduler
from warmturn.engine.sequence import Sequence
from warmturn.engine.startup import load

CHUNK_TOKENS = 512
TEXT = " ".join(topics["types"].split() + topics["compound"].split())
_HEADER_BYTES = 20  # A mark of 8 bytes, the chunks' length, the vocabulary's size and their count.
_LEAST_LOGPROB = -16  # llama-perplexity leaves rarer tokens out of its sum.


def logprobs(model, quantization, chunks, **more):
    """The rows that llama-perplexity counts: those of each chunk's second half but its last."""
    options = EngineOptions(
        device="cpu", quantization=quantization, max_num_seqs=CHUNK_TOKENS, **more
    )
    with closing(load(str(model), options)) as loaded:
        cache, offload, kernels = loaded.parts
        scheduler = Scheduler(cache, offload, options)
        for ids in chunks:
            scheduler.add(sequence := Sequence(ids, CHUNK_TOKENS, score_prompt=True), 0)
            scheduler.admit(0)
            batch = scheduler.schedule(0)
            logits = kernels.run([chunk for _, chunk in batch])
            scheduler.advance(batch)
            scheduler.remove(sequence, None, 0)
            yield (logits.values - logits.log_totals[:, None])[CHUNK_TOKENS // 2 : -1]


class Baseline:
    """The log-probabilities that llama.cpp gives for an unquantised file.

    They are kept beside that file, and so is each peer's output, so neither is computed twice.
    """

    def __init__(self, tree, gguf, chunk_count, *options):
        self._folder = gguf.with_name(f"{gguf.stem}-divergence-{chunk_count}")
        self._chunk_count = chunk_count
        self._folder.mkdir(exist_ok=True)
        (self._folder / "text.txt").write_text(TEXT)
        self._perplexity(tree, gguf, "baseline", options)
        tokens = chunk_count * CHUNK_TOKENS
        ids = np.fromfile(self._folder / "logits", np.int32, tokens, offset=_HEADER_BYTES)
        self.chunks = ids.reshape(chunk_count, CHUNK_TOKENS)

    def of_peer(self, tree, gguf, *options, name="llama.cpp"):
        """The divergence that the llama-perplexity of `tree` finds. `name` is for its options."""
        output = self._perplexity(tree, gguf, name, ["--kl-divergence", *options])
        if not (found := re.search(r"Mean +KLD: +([0-9.]+)", output)):
            sys.exit(f"{name} gave no divergence; see {self._folder}")
        return float(found[1])

    def of_warmturn(self, gguf, **options):
        """warmturn's divergence, by llama-perplexity's formula."""
        offset = _HEADER_BYTES + self.chunks.nbytes
        stored = np.memmap(self._folder / "logits", np.uint16, "r", offset)
        stored = stored.reshape(self._chunk_count, CHUNK_TOKENS // 2 - 1, -1)
        means = []
        for rows, ours in zip(stored, logprobs(gguf, None, self.chunks, **options), strict=True):
            # A row has a float32 scale and offset, and then a 16-bit code for each token.
            scale, least = np.hsplit(np.array(rows[:, :4]).view(np.float32), 2)
            exact = scale * rows[:, 4 : 4 + ours.shape[1]] + least
            terms = np.exp(exact) * (exact - ours)
            means.append(terms.sum(1, where=exact > _LEAST_LOGPROB).mean())
        return float(np.mean(means))

    def _perplexity(self, tree, gguf, name, options):
        log = self._folder / f"{gguf.stem}-{name}.log"
        if not log.exists():
            command = [tree.resolve() / "build/bin/llama-perplexity", "-m", gguf.resolve()]
            command += ["-f", "text.txt", "-c", CHUNK_TOKENS, "-b", CHUNK_TOKENS]
            command += ["--chunks", self._chunk_count, "--kl-divergence-base", "logits", *options]
            output = subprocess.check_output(
                list(map(str, command)), stderr=subprocess.STDOUT, cwd=self._folder
            )
            log.write_bytes(output)
        return log.read_text(errors="replace")
