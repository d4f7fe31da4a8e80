"""Weights in a mapped file give the bits of resident ones, and the file follows the checkpoint."""

import shutil

import pytest

from tests.support.rig import tokens
from warmturn import SetupError
from warmturn.engine import machine
from warmturn.engine.models import spec_from_config
from warmturn.engine.options import EngineOptions
from warmturn.engine.weight_offload import WeightOffload
from warmturn.kernels import mapped, ops
from warmturn.model.config import read_config
from warmturn.model.source import Source

UVA = {"cpu_offload_gb": 1}
PREFETCH = {"offload_group_size": 1}


@pytest.fixture
def start(make_rig, tmp_path):
    def start(model, **options):
        return make_rig(model, kernels="native", weight_cache_dir=tmp_path / "cache", **options)

    start.files = lambda: sorted((tmp_path / "cache").glob("*/*"))
    return start


def scores(rig):
    output = rig.run(tokens(60), max_tokens=4, score_prompt=True).output
    return output.prompt_scores, output.scores


def offload_of(folder, **options):
    options = EngineOptions(**options)
    model = spec_from_config(Source(str(folder)), read_config(folder), options)
    return WeightOffload(model, options)


@pytest.mark.parametrize(
    ("family", "shared", "offload"),
    [
        ("llama", {}, UVA),
        ("gpt_oss", {"quantization": "int4"}, PREFETCH),
        ("kimi_linear", {}, UVA | {"offload_backend": "prefetch", "offload_prefetch_step": 9}),
        ("gemma4", {"quantization": "int8"}, {"offload_group_size": 2}),
    ],
)
def test_first_and_second_start_give_the_resident_bits(family, shared, offload, start, monkeypatch):
    expected = scores(start(family, **shared))
    assert not start.files()
    assert scores(start(family, **shared, **offload)) == expected
    monkeypatch.setattr(mapped, "pack", None)  # The second start packs nothing into the file.
    second = start(family, **shared, **offload)
    (file,) = start.files()
    shutil.rmtree(file.parent)
    assert scores(second) == expected


def test_a_draft_model_stays_resident(start, folder_of):
    draft = {"method": "draft_model", "model": str(folder_of("llama")), "num_speculative_tokens": 2}
    rig = start("gpt_oss", speculative_config=draft, **PREFETCH)
    assert scores(rig) == scores(start("gpt_oss"))
    assert len(start.files()) == 1


def test_other_options_and_edited_weights_get_their_own_file(start, folder_of, tmp_path):
    folder = shutil.copytree(folder_of("llama"), tmp_path / "model")
    before = scores(start(folder, **UVA))
    start(folder, quantization="int8", **UVA)
    start(folder, offload_group_size=2)
    path = folder / "model.safetensors"
    data = path.read_bytes()
    with path.open("r+b") as file:
        file.seek(len(data) - 4000)
        file.write(bytes(2000))
    shutil.copystat(folder_of("llama") / path.name, path)
    assert scores(start(folder, **UVA)) == scores(start(folder)) != before
    assert len(start.files()) == 4


def test_layers_are_chosen_as_in_vllm(folder_of):
    def chosen(**options):
        offload = offload_of(folder_of("llama", num_hidden_layers=16), **options)
        return [offload.model.recording.layers.index(layer) for layer in offload.layers]

    assert chosen() == []
    assert chosen(offload_group_size=8, offload_num_in_group=2) == [6, 7, 14, 15]
    assert chosen(cpu_offload_gb=1e-4) == [0, 1]  # A layer has about 58,000 bytes.


def test_chosen_experts_are_read_as_soon_as_the_router_has_run(folder_of):
    program = offload_of(folder_of("gpt_oss"), **PREFETCH).program().ops
    routers = [index for index, op in enumerate(program) if isinstance(op, ops.Route)]
    assert len(routers) == 3
    for index in routers:
        products = [op for op in program[index:] if isinstance(op, ops.Matmul)][:2]
        reads = program[index + 1 : index + 3]
        assert [(op.weight, op.routes) for op in reads] == [(p.weight, p.routes) for p in products]


def test_offloaded_weights_need_no_memory(start, folder_of, monkeypatch):
    offload = offload_of(folder_of("gpt_oss"), **UVA)
    free_bytes = (513 << 20) + offload.model.weights.size_bytes - offload.size_bytes // 2
    monkeypatch.setattr(machine, "free_memory_bytes", lambda: free_bytes)
    with pytest.raises(SetupError, match="does not fit in memory"):
        start("gpt_oss", device_cache="1MiB")
    start("gpt_oss", device_cache="1MiB", **UVA)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"offload_backend": "disk"}, "one of auto, uva, prefetch"),
        ({"offload_backend": "uva"}, "needs --cpu-offload-gb"),
        ({"cpu_offload_gb": -1}, "--cpu-offload-gb must be"),
        ({"cpu_offload_gb": float("nan")}, "--cpu-offload-gb must be"),
        (UVA | PREFETCH, "not both"),
        (PREFETCH | {"offload_backend": "uva"}, "not a group size"),
        (PREFETCH | {"offload_num_in_group": 2}, "at most --offload-group-size"),
        (PREFETCH | {"offload_prefetch_step": 0}, "1 or more"),
        (UVA | {"kernels": "reference"}, "needs the native kernels"),
        (UVA | {"weight_cache": "1KiB"}, "cannot hold"),
    ],
)
def test_bad_options_are_refused(options, message, make_rig, tmp_path):
    with pytest.raises(SetupError, match=message):
        make_rig("llama", weight_cache_dir=tmp_path, **{"kernels": "native"} | options)
