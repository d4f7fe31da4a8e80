"""Writes GGUF files with the `gguf` package, which is also the oracle for their weights."""

import gguf
import numpy as np
from tokenizers import pre_tokenizers

from tests.support import models

Type = gguf.GGMLQuantizationType
TOKENS = models.SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet())


def random_tensor(shape, kind, rng):
    """Every bit of every code and factor is random. The float scales are small and finite."""
    weights, size_bytes = gguf.GGML_QUANT_SIZES[kind]
    if weights == 1:
        return gguf.quantize(rng.normal(0, 0.05, shape).astype(np.float32), kind)
    blocks = rng.integers(0, 256, (np.prod(shape) // weights, size_bytes), np.uint8)
    if kind == Type.MXFP4:
        blocks[:, 0] = rng.integers(119, 122, len(blocks))
    else:
        count = 2 if kind.name in ("Q4_1", "Q5_1", "Q2_K", "Q4_K", "Q5_K") else 1
        at = size_bytes - 2 * count if kind.name in ("Q2_K", "Q3_K", "Q6_K") else 0
        scales = blocks[:, at : at + 2 * count].view(np.float16)
        scales[:] = rng.uniform(0.5, 1, scales.shape) * rng.choice([-1, 1], scales.shape)
        scales *= 0.05 / gguf.dequantize(blocks, kind).std()
    return blocks.reshape(*shape[:-1], -1)


def write_llama(path, type_of, metadata=None, architecture="llama", **options):
    """A tiny Llama, whose matrices have the types that `type_of` gives for their names."""
    rng, hidden, writer = (
        np.random.default_rng(0),
        256,
        gguf.GGUFWriter(path, architecture, **options),
    )
    fields = {
        "llama.block_count": 2,
        "llama.context_length": 512,
        "llama.embedding_length": hidden,
        "llama.feed_forward_length": 512,
        "llama.attention.head_count": 4,
        "llama.attention.head_count_kv": 2,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": TOKENS,
        "tokenizer.ggml.token_type": [3] * 3 + [1] * 256,
        "tokenizer.ggml.eos_token_id": models.EOS,
        "tokenizer.chat_template": models.CHATML,
    } | (metadata or {})
    for key, value in fields.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    shapes = {"token_embd": (len(TOKENS), hidden), "output_norm": (hidden,)}
    for layer in range(2):
        own = {"attn_q": hidden, "attn_k": 128, "attn_v": 128, "attn_output": hidden}
        own |= {"ffn_gate": 512, "ffn_up": 512}
        shapes |= {f"blk.{layer}.{name}": (rows, hidden) for name, rows in own.items()}
        shapes[f"blk.{layer}.ffn_down"] = (hidden, 512)
        shapes |= {f"blk.{layer}.{name}_norm": (hidden,) for name in ("attn", "ffn")}
    for name, shape in shapes.items():
        if len(shape) == 1:
            writer.add_tensor(f"{name}.weight", rng.uniform(0.5, 1.5, shape).astype(np.float32))
        else:
            kind = Type[type_of(name)]
            writer.add_tensor(f"{name}.weight", random_tensor(shape, kind, rng), raw_dtype=kind)
    _finish(writer)
    return path


def dequantised(path, to):
    """Writes the same model in float32."""
    reader = gguf.GGUFReader(path)
    writer = gguf.GGUFWriter(to, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")) and field.contents() != []:
            writer.add_key_value(key, field.contents(), *field.types[:2])
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, gguf.dequantize(tensor.data, tensor.tensor_type))
    _finish(writer)
    return to


def _finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
