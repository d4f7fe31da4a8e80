"""The least time that a step can take on this machine, from the tensors in the file."""

import math

from gguf import GGMLQuantizationType as Type

from benchmarks import models

_FLOATS = (Type.F32, Type.F16, Type.BF16)
_KV_BYTES, _STATE_BYTES = 2, 4


class Ceilings:
    """Counts only reading and multiplying, and lets either hide the other entirely."""

    def __init__(self, path, limits):
        self._metadata, self._tensors = models.gguf_header(path)
        self._limits = limits

    def of(self, cell):
        """The most tokens per second in a cell, and the name of the limit that sets it."""
        costs = [*self._weights(cell), self._attention(cell), self._scan(cell)]
        read_bytes, multiply_s = map(sum, zip(*costs, strict=True))
        read_s = read_bytes / self._limits.bandwidth
        seconds, name = max((read_s, "bandwidth"), (multiply_s, "multiply-adds"))
        return cell.tokens / seconds, name

    def _weights(self, cell):
        """The bytes that each matrix reads, and the seconds that its products take."""
        is_tied = not any(tensor.name == "output.weight" for tensor in self._tensors)
        head = "token_embd.weight" if is_tied else "output.weight"
        # No state depends on the last MLP, so only the rows that need logits go through it.
        for_outputs = (head, f"blk.{self._size('block_count') - 1}.ffn_")
        for tensor in self._tensors:
            if len(tensor.shape) == 1 or (tensor.name == "token_embd.weight" and not is_tied):
                continue
            rows = cell.sequences if tensor.name.startswith(for_outputs) else cell.tokens
            chosen = self._size("expert_used_count") / tensor.shape[0] if tensor.shape[2:] else 1
            share_read = 1 - (1 - chosen) ** rows  # As if all experts were equally likely.
            size_bytes = tensor.row_bytes * math.prod(tensor.shape[:-1])
            products = rows * chosen * math.prod(tensor.shape)
            yield share_read * size_bytes, products / self._rate(tensor.type)

    def _attention(self, cell):
        """The sequences share their history, so it need be read only once."""
        keys = [each.shape[0] for each in self._tensors if each.name.endswith("attn_k.weight")]
        group = self._size("attention.head_count") // self._size("attention.head_count_kv")
        new = cell.tokens / cell.sequences
        read_bytes = 2 * sum(keys) * _KV_BYTES * (cell.depth + cell.tokens)
        products = 2 * sum(keys) * group * cell.tokens * (cell.depth + new / 2)
        return read_bytes, products / self._limits.floats

    def _scan(self, cell):
        """The delta rule multiplies each value of its state three times for a token."""
        layers = sum(tensor.name.endswith("ssm_out.weight") for tensor in self._tensors)
        values = layers * self._size("ssm.inner_size") * self._size("ssm.state_size")
        products = 3 * values * cell.tokens
        return values * _STATE_BYTES * cell.sequences, products / self._limits.floats

    def _rate(self, kind):
        if kind in _FLOATS:
            return self._limits.floats
        return self._limits.byte_codes if kind == Type.Q8_0 else self._limits.small_codes

    def _size(self, key):
        return self._metadata.get(f"{self._metadata['general.architecture']}.{key}", 0)
