"""Writes bench-hybrid-moe, a Q4_K_M file in the shape of Qwen3.5-35B-A3B, with random weights.

It has that model's widths, with 8 of its 40 layers, 192 of its 256 experts and SmolLM2's
vocabulary. Random codes go straight into the file's blocks, so nothing is converted or quantised.
"""

import math
from typing import NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, GGUFWriter, LlamaFileType

F32, Q4_K, Q6_K = (GGMLQuantizationType[name] for name in ("F32", "Q4_K", "Q6_K"))
LAYERS, ATTENTION_INTERVAL, HIDDEN = 8, 4, 2048
HEADS, KV_HEADS, HEAD_DIM = 16, 2, 256
DELTA_KEY_HEADS, DELTA_HEADS, DELTA_DIM, CONV_TAPS = 16, 32, 128, 4
EXPERTS, CHOSEN, EXPERT_WIDTH = 192, 8, 512
# Layers add little to a token's embedding, so that different tokens choose different experts.
OUTPUT_GAIN = 0.3
# The router's rows differ in length, so that some experts are chosen far more often than others.
ROUTER_SKEW = 0.2
SIZES = {
    "block_count": LAYERS,
    "context_length": 262144,
    "embedding_length": HIDDEN,
    "full_attention_interval": ATTENTION_INTERVAL,
    "attention.head_count": HEADS,
    "attention.head_count_kv": KV_HEADS,
    "attention.key_length": HEAD_DIM,
    "attention.value_length": HEAD_DIM,
    "rope.dimension_count": HEAD_DIM // 4,
    "expert_count": EXPERTS,
    "expert_used_count": CHOSEN,
    "expert_feed_forward_length": EXPERT_WIDTH,
    "expert_shared_feed_forward_length": EXPERT_WIDTH,
    "ssm.conv_kernel": CONV_TAPS,
    "ssm.state_size": DELTA_DIM,
    "ssm.group_count": DELTA_KEY_HEADS,
    "ssm.time_step_rank": DELTA_HEADS,
    "ssm.inner_size": DELTA_HEADS * DELTA_DIM,
}


class Matrix(NamedTuple):
    """A quantised matrix, or a stack of them. Its outputs are `gain` times its inputs' size."""

    shape: tuple[int, ...]
    type: GGMLQuantizationType = Q4_K
    gain: float = 1.0

    @property
    def blocks(self):
        """How many blocks it has, and the bytes in each."""
        weights, size_bytes = GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // weights, size_bytes


def write(path, metadata):
    """`metadata` is that of the GGUF file whose tokenizer the model takes."""
    rng = np.random.default_rng(0)
    tensors = dict(_tensors(len(metadata["tokenizer.ggml.tokens"]), rng))
    writer = GGUFWriter(path, "qwen35moe")
    _add_metadata(writer, metadata)
    for name, tensor in tensors.items():
        is_matrix = isinstance(tensor, Matrix)
        size_bytes = math.prod(tensor.blocks) if is_matrix else 4 * tensor.size
        kind = tensor.type if is_matrix else F32
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), size_bytes, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor in tensors.values():
        is_matrix = isinstance(tensor, Matrix)
        writer.write_tensor_data(_blocks(tensor, rng) if is_matrix else tensor.astype(np.float32))
    writer.close()


def _add_metadata(writer, metadata):
    writer.add_file_type(LlamaFileType.MOSTLY_Q4_K_M)
    for key, size in SIZES.items():
        writer.add_uint32(f"{writer.arch}.{key}", size)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e7)
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    adders = {
        str: writer.add_string,
        bool: writer.add_bool,
        int: writer.add_uint32,
        list: writer.add_array,
    }
    for key, value in metadata.items():
        if key.startswith("tokenizer."):
            adders[type(value)](key, value)


def _tensors(vocabulary, rng):
    yield "token_embd.weight", Matrix((vocabulary, HIDDEN), gain=math.sqrt(HIDDEN))
    for layer in range(LAYERS):
        # llama-quantize gives more bits to the outer eighths of the layers, and to every third.
        edge = LAYERS // 8
        finer = Q4_K if edge <= layer < LAYERS - edge and (layer - edge) % 3 != 2 else Q6_K
        mixer = _delta_net(finer, rng) if (layer + 1) % ATTENTION_INTERVAL else _attention(finer)
        for name, tensor in (mixer | _experts(finer, rng)).items():
            yield f"blk.{layer}.{name}", tensor
    yield "output_norm.weight", np.ones(HIDDEN)
    yield "output.weight", Matrix((vocabulary, HIDDEN), Q6_K)


def _attention(finer):
    return {
        "attn_norm.weight": np.ones(HIDDEN),
        "attn_q.weight": Matrix((2 * HEADS * HEAD_DIM, HIDDEN)),  # Each head has a gate.
        "attn_k.weight": Matrix((KV_HEADS * HEAD_DIM, HIDDEN)),
        "attn_v.weight": Matrix((KV_HEADS * HEAD_DIM, HIDDEN), finer),
        "attn_q_norm.weight": np.ones(HEAD_DIM),
        "attn_k_norm.weight": np.ones(HEAD_DIM),
        "attn_output.weight": Matrix((HIDDEN, HEADS * HEAD_DIM), gain=OUTPUT_GAIN),
    }


def _delta_net(finer, rng):
    values = DELTA_HEADS * DELTA_DIM
    channels = 2 * DELTA_KEY_HEADS * DELTA_DIM + values
    return {
        "attn_norm.weight": np.ones(HIDDEN),
        "attn_qkv.weight": Matrix((channels, HIDDEN), finer),
        "attn_gate.weight": Matrix((values, HIDDEN)),
        "ssm_conv1d.weight": rng.normal(0, CONV_TAPS**-0.5, (channels, CONV_TAPS)),
        "ssm_alpha.weight": Matrix((DELTA_HEADS, HIDDEN)),
        "ssm_beta.weight": Matrix((DELTA_HEADS, HIDDEN)),
        # The state decays slowly enough that no chunk of the scan reaches a denormal number.
        "ssm_a": -rng.uniform(1, 4, DELTA_HEADS),
        "ssm_dt.bias": rng.uniform(-7, -3, DELTA_HEADS),
        "ssm_norm.weight": np.ones(DELTA_DIM),
        "ssm_out.weight": Matrix((HIDDEN, values), gain=OUTPUT_GAIN),
    }


def _experts(finer, rng):
    lengths = rng.lognormal(0, ROUTER_SKEW, (EXPERTS, 1))
    tensors = {
        "post_attention_norm.weight": np.ones(HIDDEN),
        "ffn_gate_inp.weight": lengths * rng.normal(0, HIDDEN**-0.5, (EXPERTS, HIDDEN)),
        "ffn_gate_inp_shexp.weight": rng.normal(0, HIDDEN**-0.5, HIDDEN),
    }
    for suffix, stack in (("exps", (EXPERTS,)), ("shexp", ())):
        tensors |= {
            f"ffn_gate_{suffix}.weight": Matrix((*stack, EXPERT_WIDTH, HIDDEN)),
            f"ffn_up_{suffix}.weight": Matrix((*stack, EXPERT_WIDTH, HIDDEN)),
            f"ffn_down_{suffix}.weight": Matrix((*stack, HIDDEN, EXPERT_WIDTH), finer, OUTPUT_GAIN),
        }
    return tensors


def _blocks(matrix, rng):
    """Uniform codes, under scales that centre them on zero and are normal float16 numbers."""
    count, size_bytes = matrix.blocks
    words = rng.bit_generator.random_raw(count * size_bytes // 8)
    blocks = words.view(np.uint8).reshape(count, size_bytes)
    deviation = matrix.gain / math.sqrt(matrix.shape[-1])
    if matrix.type == Q4_K:  # A weight is step * 8 * (code - 7.5).
        step = deviation / (8 * np.arange(16).std())
        blocks[:, :4] = np.float16([step, 7.5 * step]).view(np.uint8)
        blocks[:, 4:16] = [0x08] * 8 + [0x88] * 4
    else:  # A weight is step * (code - 32), times 4 or -4.
        step = deviation / (4 * np.arange(64).std())
        blocks[:, -18:-2] = np.int8([4, -4] * 8).view(np.uint8)
        blocks[:, -2:] = np.float16([step]).view(np.uint8)
    return blocks
