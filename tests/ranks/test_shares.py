"""What each rank holds and sends, and the records that the ranks make between them."""

import math
import pickle
import subprocess
import sys

import psutil
import pytest

from tests.support import models, mtp
from tests.support.gguf_files import write_llama
from tests.support.rig import tokens
from warmturn.cache.layout import StateClass
from warmturn.engine import machine
from warmturn.engine.models import read_sharding
from warmturn.engine.options import EngineOptions
from warmturn.errors import SetupError
from warmturn.kernels import ops
from warmturn.kernels.builtin import NativeBackend
from warmturn.model.checkpoint import open_source
from warmturn.ranks.exchanges import Broadcast, Receive

LAYERS = 9


def sharded(folder, size, **options):
    source = open_source(str(folder))
    return read_sharding(source, EngineOptions(tensor_parallel_size=size, **options))


def bytes_read(program):
    return sum(part.nbytes for each in program.operands(ops.Matrix) for part in each.read())


@pytest.fixture(scope="module")
def nine_layers(tmp_path_factory):
    model = models.make_model("glm5", num_hidden_layers=LAYERS, indexer_types=["full"] * LAYERS)
    return models.save(model.bfloat16(), tmp_path_factory.mktemp("nine"))


@pytest.mark.parametrize(
    "family", ["llama", "gpt_oss", "qwen3_next", "glm5", "deepseek_v4", "kimi_k3"]
)
def test_each_rank_reads_its_share_of_the_weights(family, folder_of, make_rig):
    whole_bytes = bytes_read(make_rig(family).loaded.spec.program)
    for size in (2, 4):
        held = list(map(bytes_read, sharded(folder_of(family), size).programs))
        assert sum(held) >= whole_bytes
        assert max(held) < 1.15 * whole_bytes / size


def test_a_worker_holds_only_its_share_in_memory(folder_of, make_rig):
    """Most of this model is 96 MiB of MLP, and a worker's other memory is the same for any size."""
    folder = folder_of("llama", hidden_size=512, intermediate_size=16384, num_hidden_layers=2)
    held = {}
    for size in (2, 4):
        rig = make_rig(folder, kernels="native", tensor_parallel_size=size)
        worker = psutil.Process(rig.engine.status()["ranks"]["pids"][-1])
        held[size] = worker.memory_info().rss
        rig.close()
    assert 0.7 < (held[2] - held[4]) / (24 << 20) < 1.3


def test_kv_heads_and_recurrent_heads_are_shared_out(folder_of, make_rig):
    whole = make_rig("all_three").pool.geometry
    own = sharded(folder_of("all_three"), 2)
    for each in (StateClass.FULL, StateClass.WINDOW):
        assert own.geometry.page_bytes(each) * 2 == whole.page_bytes(each)
    for extents in own.extents:
        held_bytes = sum(each.size_bytes for each in extents[StateClass.RECURRENT])
        assert held_bytes < 0.7 * whole.layout.recurrent_bytes


@pytest.mark.parametrize("size", [2, 3, 4, 8])
def test_layer_split_leaves_a_rank_its_layers_and_one_more(size, nine_layers, make_rig):
    whole_bytes = make_rig(nine_layers).pool.geometry.page_bytes(StateClass.FULL)
    plain, split = (sharded(nine_layers, size, layer_split=each) for each in (False, True))
    assert plain.geometry.page_bytes(StateClass.FULL) == whole_bytes
    bound = (math.ceil(LAYERS / size) + 1) / LAYERS
    assert split.geometry.page_bytes(StateClass.FULL) <= bound * whole_bytes


def test_layer_split_keeps_that_bound_when_layers_share_an_indexer(folder_of, make_rig):
    whole_bytes = make_rig("glm5").pool.geometry.page_bytes(StateClass.FULL)
    own = sharded(folder_of("glm5"), 4, layer_split=True).geometry
    assert own.page_bytes(StateClass.FULL) <= 2 / 3 * whole_bytes


def test_dense_layer_has_four_collectives(folder_of):
    """The other two are for the embedding and the logits."""
    program = sharded(folder_of("llama"), 2).programs[0]
    assert sum(isinstance(op, ops.Exchange) for op in program.ops) == 3 * 4 + 2


def test_latents_are_on_their_way_while_the_indexer_runs(nine_layers):
    kinds = (Broadcast, Receive, ops.TopK, ops.SparseAttention)
    layer = [Broadcast, Broadcast, Receive, ops.TopK, Receive, ops.SparseAttention]
    for program in sharded(nine_layers, 4, layer_split=True).programs:
        assert [type(op) for op in program.ops if isinstance(op, kinds)] == layer * LAYERS


def test_layer_split_fits_a_longer_prompt_and_counts_what_it_sends(nine_layers, make_rig):
    page_bytes = make_rig(nine_layers).pool.geometry.page_bytes(StateClass.FULL)
    options = {"tensor_parallel_size": 3, "layer_split": True, "device_cache": 3 * page_bytes}
    rig = make_rig(nine_layers, kernels="native", **options)
    rig.run(tokens(100), max_tokens=2)  # Each of its two steps sends four pages to two ranks.
    assert rig.engine.status()["ranks"]["layer_split_bytes"] == 2 * 4 * 2 * page_bytes


@pytest.mark.parametrize(
    ("family", "kv_cache_dtype"),
    [("all_three", "int8"), ("granite", "auto"), ("glm5", "auto"), ("deepseek_v4", "fp8")],
)
def test_what_one_count_has_stored_another_loads(family, kv_cache_dtype, make_rig, tmp_path):
    def start(name, **ranks):
        shared = {"kernels": "native", "kv_cache_dtype": kv_cache_dtype, "window_offload": "store"}
        return make_rig(family, disk_dir=tmp_path / name, **shared, **ranks)

    def records(name):
        return {p.name: p.read_bytes() for p in (tmp_path / name).glob("warmturn-records/*-*")}

    one = start("one")
    four = start("four", tensor_parallel_size=4, layer_split=True)
    first, _ = (rig.run(tokens(75), max_tokens=2) for rig in (one, four))
    assert records("four") == records("one") != {}
    expected = one.run(first.history + tokens(4), max_tokens=2, salt="cold").output.scores
    four.close()
    turn = start("four", tensor_parallel_size=2).run(first.history + tokens(4), max_tokens=2)
    assert turn.report["reused"]["disk"] >= 75
    assert turn.output.scores == expected


def test_host_tier_has_its_size_once_for_all_ranks(make_rig, tmp_path):
    """Each rank has half of this model's state. The drafter's tier comes on top."""
    mtp.save_with_head(tmp_path)
    shared = {"kernels": "native", "host_cache": "256MiB", "speculative_config": {"method": "mtp"}}
    found = []
    for size in (1, 2):
        rig = make_rig(tmp_path, tensor_parallel_size=size, **shared)
        rig.run(tokens(75), max_tokens=1)
        status = rig.engine.status()
        host, drafter = (each["tiers"]["host"] for each in (status, status["speculation"]))
        found.append((host["capacity_bytes"], host["used_bytes"], drafter["capacity_bytes"]))
    assert found[1] == found[0]
    assert found[0][0] == 256 << 20
    assert found[0][1] > 0


def test_worker_makes_no_folder_of_its_own_for_a_gguf_file(tmp_path):
    """It ends by being killed, and would leave that behind."""
    write_llama(tmp_path / "model.gguf", lambda _: "Q8_0")
    source = open_source(str(tmp_path / "model.gguf"))
    in_worker = pickle.loads(pickle.dumps(source))
    assert (in_worker.folder, in_worker.tensors.keys()) == (source.folder, source.tensors.keys())


def test_ranks_on_a_cpu_share_its_memory(make_rig, monkeypatch):
    monkeypatch.setattr(machine, "free_memory_bytes", lambda: 3 << 30)
    make_rig("llama", kernels="native", device_cache="1200MiB")
    with pytest.raises(SetupError, match="each of its 2 ranks needs"):
        make_rig("llama", kernels="native", device_cache="1200MiB", tensor_parallel_size=2)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tensor_parallel_size": 0}, "--tensor-parallel-size must be a whole number from 1"),
        ({"layer_split": True}, "--layer-split needs a --tensor-parallel-size"),
        ({"tensor_parallel_size": 2, "cpu_offload_gb": 1}, "weight offload cannot be combined"),
    ],
)
def test_what_cannot_be_done_is_refused(options, words):
    with pytest.raises(SetupError, match=words):
        EngineOptions(**options)


def test_kernels_that_cannot_exchange_are_refused(make_rig, monkeypatch):
    monkeypatch.setattr(NativeBackend, "runs_ranks", False)
    with pytest.raises(SetupError, match="not possible with the native kernels"):
        make_rig("llama", kernels="native", tensor_parallel_size=2)


@pytest.mark.slow
def test_one_rank_imports_nothing_of_this_and_starts_no_process(folder_of):
    script = (
        "import sys, psutil, warmturn\n"
        "with warmturn.LLM(sys.argv[1], device_cache='8MiB') as llm:\n"
        "    llm.complete('a', max_tokens=1)\n"
        "    print(psutil.Process().children(), 'warmturn.ranks' in sys.modules)\n"
    )
    command = [sys.executable, "-c", script, folder_of("llama")]
    assert subprocess.run(command, capture_output=True, text=True).stdout == "[] False\n"
