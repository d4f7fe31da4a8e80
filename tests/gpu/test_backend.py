"""The triton back end's choices and sizes. The interpreter stands in for the GPU."""

import gc
import logging
import weakref
from functools import partial

import pytest
import torch
import triton
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from tests.support.rig import Rig, tokens
from tests.support.server import serving, wait_for
from warmturn import SetupError
from warmturn.check.environment import describe_environment
from warmturn.engine import machine, progress
from warmturn.engine.backend_choice import choose_kernels
from warmturn.engine.options import EngineOptions
from warmturn.kernels.gpu import backend, sizes
from warmturn.kernels.gpu.backend import TritonBackend
from warmturn.kernels.gpu.device import Target
from warmturn.kernels.gpu.interpreter import ImmediateStream, InterpreterDevice
from warmturn.kernels.gpu.weights import pack
from warmturn.kernels.ops import Matrix
from warmturn.model.gguf.blocks import BLOCK_TYPES

MIB = 1 << 20


def choose(**options):
    return choose_kernels(EngineOptions(**options))


@pytest.fixture
def gpu(monkeypatch, caplog):
    """A machine with a GPU, whose kernels are interpreted. The test may change the device."""
    caplog.set_level(logging.INFO)
    device = InterpreterDevice()
    device.target = Target("sm_90", device.target.shared_bytes)
    device.free_bytes = 700 * MIB
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(backend, "is_interpreted", lambda: False)
    monkeypatch.setattr(backend, "open_device", lambda name: device)
    monkeypatch.setattr(backend, "_SELF_TEST_TOKENS", 9)
    monkeypatch.setattr(TritonBackend, "free_bytes", lambda _: device.free_bytes)
    return device


@pytest.fixture
def start(folder_of):
    rigs = []

    def start(family="llama", **options):
        small = {"device": "auto", "device_cache": "1MiB", "max_num_batched_tokens": 16}
        rigs.append(Rig(folder_of(family), **small | options))
        return rigs[-1]

    yield start
    for rig in rigs:
        rig.close()


@pytest.mark.slow
def test_interpreter_serves_a_hit_on_all_three_classes(folder_of):
    with serving(folder_of("all_three"), "--kernels", "triton", "--device", "cpu") as server:
        ask = partial(server.post, "/v1/completions", prompt=tokens(9), max_tokens=1, logprobs=2)
        cold, hit = (ask(temperature=0).json() for _ in range(2))
        assert "Kernels: triton (interpreter)" in server.log.read_text()
    assert hit["usage"]["prompt_tokens_details"]["cached_tokens"] == 8
    assert hit["choices"][0]["logprobs"] == cold["choices"][0]["logprobs"]


def test_numerics_id_names_the_architecture_triton_and_the_kernels(gpu, monkeypatch, tmp_path):
    monkeypatch.setattr(triton, "__version__", "3.10.12+git1234567")
    monkeypatch.setattr(backend, "__file__", str(tmp_path / "backend.py"))
    monkeypatch.setattr(backend, "_kernels_digest", backend._kernels_digest.__wrapped__)
    gpu.target = Target("gfx1201", 0)
    before = choose().numerics_id
    (tmp_path / "matmul.py").write_text("DEPTH = 32")
    assert before.startswith("triton-3.10.12-gfx1201-")
    assert choose().numerics_id != before


def test_gpu_is_the_default_and_has_longer_steps(gpu):
    for options in ({}, {"device": "cuda"}, {"kernels": "triton"}):
        chosen = choose(**options)
        assert (type(chosen), chosen.device_name, chosen.step_tokens) == (
            TritonBackend,
            "cuda",
            4096,
        )
    assert choose(device="cpu").step_tokens == 512
    assert choose(kernels="reference").device_name == "cpu"


@pytest.mark.parametrize(
    ("target", "name", "value", "reason"),
    [
        (backend, "find_spec", lambda name: None, "Triton 3.6 or later, which is not installed"),
        (triton, "__version__", "3.5.1", "this is 3.5.1"),
        (backend, "is_interpreted", lambda: True, "unset it for a GPU"),
        (None, "target", Target("sm_75", 0), "this one is sm_75"),
        (backend, "open_device", lambda name: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_gpu_that_triton_cannot_drive(target, name, value, reason, gpu, monkeypatch, caplog):
    monkeypatch.setattr(target or gpu, name, value)
    with pytest.raises(SetupError, match=reason):
        choose(kernels="triton", device="cuda")
    assert choose().description.startswith("native")
    assert choose(device="cuda").numerics_id == "reference-cuda"
    assert [reason in each.message for each in caplog.records] == [True, True]


def test_machine_without_a_gpu(monkeypatch, caplog):
    assert choose().device_name == "cpu"
    assert not caplog.text
    for options in ({"device": "cuda"}, {"kernels": "triton"}):
        with pytest.raises(SetupError, match="PyTorch finds no GPU"):
            choose(**options)
    monkeypatch.setattr(backend, "is_interpreted", lambda: False)
    with pytest.raises(SetupError, match="set TRITON_INTERPRET=1"):
        choose(kernels="triton", device="cpu")


@pytest.mark.slow
def test_auto_takes_a_gpu_that_passes_and_sizes_the_pool_from_it(gpu, start, monkeypatch, caplog):
    monkeypatch.setattr(TritonBackend, "hardware", "Acme H1")
    monkeypatch.setattr(TritonBackend, "runner_bytes", lambda *_: 88 * MIB)
    loaded = start(device_cache=None).loaded
    assert "Self-test: passed on 9 tokens" in caplog.text
    assert 89 * MIB < loaded.limits.pool_bytes < 0.9 * (700 - 512 - 88) * MIB
    described = describe_environment(loaded, loaded.options, {})
    assert "-sm_90-" in described["kernels"]
    assert "Acme H1" in described["hardware"]


class RecordingStream(ImmediateStream):
    def __init__(self):
        self.launches = []

    def launch(self, launch):
        self.launches.append(launch)


def graphs_lose_a_launch(gpu):
    def capture(enqueue):
        enqueue(recorded := RecordingStream())
        kept = [each for each in recorded.launches if each.kernel.__name__ != "attend"]
        return lambda stream: [stream.launch(each) for each in kept]

    gpu.capture = capture


def kernel_does_not_compile(gpu):
    def capture(enqueue):
        raise triton.OutOfResources(200_000, 100_000, "shared memory")

    gpu.capture = capture


def launch_breaks_the_device(gpu):
    def fail(*_):
        gpu.compute.record = fail
        raise RuntimeError("CUDA error: an illegal memory access\nwas encountered")

    gpu.compute.launch = fail


def memory_cannot_be_asked_for(gpu):
    del gpu.free_bytes


def memory_is_short(gpu):
    gpu.free_bytes = 100 * MIB


@pytest.mark.parametrize(
    ("plant", "reason"),
    [
        (graphs_lose_a_launch, "the logits of a graph replay differ"),
        (kernel_does_not_compile, "OutOfResources: out of resource: shared memory"),
        (launch_breaks_the_device, "illegal memory access was encountered"),
        (memory_cannot_be_asked_for, "has no attribute 'free_bytes'"),
        (memory_is_short, "does not fit in the device's memory"),
    ],
)
def test_auto_leaves_a_failing_gpu_and_says_why(
    plant, reason, gpu, start, monkeypatch, caplog, tmp_path
):
    pools = weakref.WeakSet()
    left_at_release = []
    start_runner = TritonBackend.start

    def note_pool(own, program, pool, *rest):
        pools.add(pool)
        return start_runner(own, program, pool, *rest)

    def release(_):
        gc.collect()
        left_at_release.append(len(pools))

    monkeypatch.setattr(TritonBackend, "start", note_pool)
    monkeypatch.setattr(TritonBackend, "release", release)
    plant(gpu)
    rig = start(disk_dir=tmp_path)
    assert rig.loaded.numerics_id.startswith("native")
    assert len(rig.run(tokens(9)).reply) == 8
    (warning,) = (each.message for each in caplog.records if each.levelname == "WARNING")
    assert warning.startswith("Using the CPU, and not cuda")
    assert reason in warning
    assert left_at_release == [0]


@pytest.mark.parametrize("options", [{"device": "cuda"}, {"kernels": "triton"}])
def test_failing_gpu_that_was_asked_for_is_an_error(options, gpu, start):
    kernel_does_not_compile(gpu)
    with pytest.raises(SetupError, match="the kernels failed on cuda: OutOfResources"):
        start(**options)


def test_log_counts_the_kernels_while_they_compile(gpu, start, monkeypatch, caplog):
    def capture(enqueue):
        for _ in range(3):
            triton.knobs.compilation.listener(cache_hit=False)
        wait_for(lambda: "Compiling the kernels (3 so far): " in caplog.text)
        raise RuntimeError("enough")

    gpu.capture = capture
    monkeypatch.setattr(progress, "INTERVAL_S", 0.01)
    with pytest.raises(SetupError, match="enough"):
        start(device="cuda")
    assert triton.knobs.compilation.listener is None


def test_offloaded_weights_are_counted_in_host_memory(gpu, start, monkeypatch):
    monkeypatch.setattr(backend, "_SELF_TEST_TOKENS", 0)
    resident, uva, prefetch = (
        start(device_cache=None, **options).loaded.limits.pool_bytes
        for options in ({}, {"cpu_offload_gb": 1}, {"offload_group_size": 1})
    )
    assert resident < prefetch < uva
    monkeypatch.setattr(machine, "free_memory_bytes", lambda: 1000)
    with pytest.raises(SetupError, match="of offloaded weights must be in host memory"):
        start(device="cuda", cpu_offload_gb=1)


def test_recurrent_model_gets_the_rings_to_run_ahead_and_the_gpus_step(gpu, start, monkeypatch):
    monkeypatch.setattr(backend, "_SELF_TEST_TOKENS", 0)
    gpu.free_bytes = 2048 * MIB
    room = start("all_three", max_num_batched_tokens=None, max_model_len=64).kernels.context.bucket
    assert (room.rows, room.rings, room.ring_slots) == (4096, 64, 1)


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_packed_size_is_known_before_the_weights_are_read(kind):
    block_type = BLOCK_TYPES[kind]
    columns, size_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[kind]]
    codes = block_type.read(torch.zeros((6, 3 * size_bytes), dtype=torch.uint8))
    matrix = Matrix(3, 3 * columns, lambda: iter([codes]), experts=2, form=block_type.coding)
    assert sizes.packed_bytes(matrix, False) == pack(matrix, torch.device("cpu"), False).size_bytes


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("all_three", {}),
        ("qwen2", {}),
        ("qwen2", {"kv_cache_dtype": "bfloat16"}),
        ("gpt_oss", {"quantization": "int4"}),
    ],
)
def test_budget_counts_what_a_runner_allocates(family, options, start):
    rig = start(family, kernels="triton", device="cpu", **options)
    program = rig.loaded.spec.recording.program
    context = rig.kernels.context
    own = rig.loaded.backend
    for matrix, packed in context.matrices.items():
        assert own.matrix_bytes(program, matrix) == packed.size_bytes
    tensors = (*context.buffers.values(), *context.step, context.partials)
    assert (
        1
        <= sizes.context_bytes(program, context.bucket, own.gpu)
        / sum(each.nbytes for each in tensors)
        < 1.2
    )
