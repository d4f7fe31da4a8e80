"""Stands in for the few names that the connector imports from vLLM, and for its configuration."""

import sys
from dataclasses import dataclass, field
from importlib import import_module
from types import ModuleType
from types import SimpleNamespace as Bag

import torch

V1 = "vllm.distributed.kv_transfer.kv_connector.v1"
rank = 0  # of the worker that is being made


class Base:
    def __init__(self, vllm_config, role, kv_cache_config):
        self._vllm_config, self._kv_cache_config = vllm_config, kv_cache_config

    def bind_connector_metadata(self, connector_metadata):
        pass

    def get_transfer_results(self, finished):
        return Bag(finished_recving=self.get_finished(finished)[1], failed_recving=set())


@dataclass
class Stats:
    data: dict = field(default_factory=dict)


class Metrics:
    def __init__(self, config, types, labelnames, per_engine_labelvalues):
        self._gauge_cls, self._counter_cls = types
        self._labelnames, self.per_engine_labelvalues = labelnames, per_engine_labelvalues


def install(monkeypatch, version):
    """Returns the connector's class, as that release would load it."""
    empty = ("SupportsHMA", "KVConnectorMetadata", "KVConnectorWorkerMetadata")
    empty += ("KVConnectorTransferResults",) * (version >= "0.30")
    base = Bag(KVConnectorBase_V1=Base, **{name: type(name, (), {}) for name in empty})
    modules = {
        "vllm": {"__version__": version},
        V1: {"base": base},
        f"{V1}.metrics": {"KVConnectorStats": Stats, "KVConnectorPromMetrics": Metrics},
        V1.replace("v1", "utils"): {"get_current_attn_backends": lambda config: []},
        "vllm.distributed.parallel_state": {"get_tensor_model_parallel_rank": lambda: rank},
    }
    for name, contents in modules.items():
        monkeypatch.setitem(sys.modules, name, module := ModuleType(name))
        vars(module).update(contents)
    for name in ("connector", "prometheus"):
        sys.modules.pop(f"warmturn.integrations.vllm.{name}", None)
    return import_module("warmturn.integrations.vllm.connector").WarmturnConnector


def spec(kind, block, **fields):
    return type(kind, (Bag,), {})(block_size=block, unpadded_page_size_bytes=4 * block, **fields)


def full(block=16):
    return spec("FullAttentionSpec", block)


def window(size=48, block=16):
    return spec("SlidingWindowSpec", block, sliding_window=size)


def recurrent(block=16):
    return spec("MambaSpec", block, shapes=((3,), (2, 4)), dtypes=(torch.bfloat16, torch.float32))


def cache_config(*specs, blocks=64, match_unit=None):
    groups = [
        Bag(kv_cache_spec=each, layer_names=[f"layer {number}a", f"layer {number}b"])
        for number, each in enumerate(specs)
    ]
    return Bag(num_blocks=blocks, kv_cache_groups=groups, cache_hit_alignment_tokens=match_unit)


def config(model, ranks=1, failure_policy="recompute", device="cuda", **settings):
    return Bag(
        kv_transfer_config=Bag(
            kv_role="kv_both",
            kv_load_failure_policy=failure_policy,
            kv_connector_extra_config=settings,
        ),
        parallel_config=Bag(
            tensor_parallel_size=ranks,
            data_parallel_index=0,
            pipeline_parallel_size=1,
            decode_context_parallel_size=1,
            prefill_context_parallel_size=1,
        ),
        cache_config=Bag(
            enable_prefix_caching=True, cache_dtype="auto", block_size=16, prefix_match_unit=None
        ),
        device_config=Bag(device_type=device),
        load_config=Bag(load_format="auto", download_dir=None),
        speculative_config=None,
        model_config=Bag(
            model=str(model),
            revision=None,
            hf_config=Bag(to_dict=lambda: {"rope_theta": 1e4, "_name_or_path": str(model)}),
            dtype=torch.bfloat16,
            quantization=None,
            max_model_len=4096,
            multimodal_config=None,
        ),
    )
