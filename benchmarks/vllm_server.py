"""How vLLM is started on a CPU, for the benchmarks and for the connector's tests."""

import ctypes.util
import json
from pathlib import Path


def variables(threads):
    return {
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_OFFLINE": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": str(threads),
        "OMP_WAIT_POLICY": "PASSIVE",
        "LD_PRELOAD": ctypes.util.find_library("tcmalloc_minimal") or "",
        "PYTHONPATH": str(Path(__file__).parents[1] / "src"),  # not what was installed there
    }


def command(python, model, *options):
    serve = [python, "-m", "vllm.entrypoints.openai.api_server", "--model", model]
    always = ["--enforce-eager", "--enable-prefix-caching", "--enable-prompt-tokens-details"]
    return [str(part) for part in (*serve, *always, *options)]


def connector(failure_policy="recompute", **settings):
    config = {
        "kv_connector": "WarmturnConnector",
        "kv_connector_module_path": "warmturn.integrations.vllm",
        "kv_role": "kv_both",
        "kv_connector_extra_config": settings,
    }
    config |= {"kv_load_failure_policy": failure_policy} if failure_policy else {}
    return "--kv-transfer-config", json.dumps(config, default=str)
