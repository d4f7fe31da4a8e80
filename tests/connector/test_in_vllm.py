"""Against a real vLLM: `make test-vllm`. The models have random weights.

A cold run is the same request under a salt that has never been used.
"""

import json
import os
import random
import re
import shutil
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import httpx
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from benchmarks import vllm_server
from tests.support import models, vllm
from tests.support.stores import RedisStore
from warmturn.cache.keys import RecordAddress
from warmturn.offload import record
from warmturn.offload.folder import SUBFOLDER

pytestmark = pytest.mark.opt_in

PROMPT_TOKENS, REPLY_TOKENS = 520, 40
TOLERANCE = 1e-4  # vLLM's sums depend on how a prompt is cut into steps


@dataclass(frozen=True)
class Case:
    classes: str  # their letters
    block: int
    config: dict
    options: tuple = ()
    dtype: str = "float32"
    cache_mib: int = 3  # a few conversations' worth
    step: int = 1  # A prompt that another continues must be a multiple of this.


# Its kernels for a CPU take only some shapes, and the delta rule only in bfloat16.
DELTA = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 128}
DELTA |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
# There, sums in another order move log-probabilities as much as wrong state might. So a cold run
# must end a step wherever a hit can end.
SAME_STEPS = ("--max-num-batched-tokens", 40, "--max-num-seqs", 1)
SAME_STEPS += ("--mamba-ssm-cache-dtype", "float32")  # which 0.28 needs and does not choose
CASES = {
    "llama": Case("f", 32, {"head_dim": 32}),
    "gemma3": Case("fw", 32, {"sliding_window": 64}, cache_mib=2),
    "granite": Case("fr", 64, {"hidden_size": 128}, ("--max-num-batched-tokens", 64), cache_mib=2),
    "qwen3_5": Case("fr", 320, DELTA, SAME_STEPS, dtype="bfloat16", cache_mib=5, step=40),
}


def text(length, seed=None):
    generator = random if seed is None else random.Random(seed)
    return generator.choices(range(3, models.VOCAB), k=length)


def cold(server, prompt, tokens=8, **fields):
    answer = server.ask(prompt, tokens, cache_salt=uuid.uuid4().hex, **fields)
    assert answer.cached == 0
    return answer


def check_same(answer, expected):
    assert answer.logprobs == pytest.approx(expected.logprobs, abs=TOLERANCE)
    assert answer.tokens == expected.tokens


def check_hit(server, case, prompt, expected, least, tier="disk"):
    server.reset()
    answer = server.ask(prompt, len(expected.tokens))
    assert answer.cached >= least // case.block * case.block > 0
    assert answer.report["reused"] == {tier: answer.cached}
    assert answer.cached + sum(answer.report["computed"].values()) == len(prompt)
    check_same(answer, expected)
    return answer


@pytest.fixture(scope="module")
def start(request, tmp_path_factory):
    """Takes a family, vLLM's options and the connector's."""
    python, home = request.config.getoption("--vllm"), tmp_path_factory.mktemp("vllm")
    if not python:
        pytest.skip("give --vllm, the Python of an environment that has it")

    def start(family, *options, variables=None, **settings):
        case, folder = CASES[family], home / family
        if not folder.exists():
            model = models.make_model(family, **case.config)
            models.save(model.to(getattr(torch, case.dtype)), folder)
        sizes = ("--block-size", case.block, "--kv-cache-memory-bytes", case.cache_mib << 20)
        options = (*sizes, "--max-model-len", 1024, "--dtype", case.dtype, *case.options, *options)
        command = vllm_server.command(python, folder, *options, *vllm_server.connector(**settings))
        return vllm.serving(
            command, home / f"{family}-{uuid.uuid4().hex[:6]}.log", **(variables or {})
        )

    return start


@pytest.fixture(scope="module")
def release(request, start):
    """vLLM's, without the wait for a server."""
    folder = Path(request.config.getoption("--vllm")).parents[1]
    (found,) = folder.glob("lib/*/site-packages/vllm*.dist-info")
    return tuple(map(int, re.findall(r"\d+", found.name)[:2]))


@dataclass
class Rig:
    case: Case
    server: vllm.Vllm
    folder: Path
    prompt: list  # of a turn before the restart
    reply: vllm.Answer


def after_a_turn(server, folder):
    """A new conversation's second prompt, its cold answer, and the first turn's files."""
    server.reset(external=True)
    prompt = text(PROMPT_TOKENS)
    second = prompt + server.ask(prompt, REPLY_TOKENS).tokens + text(90)
    server.reset()
    files = list((folder / SUBFOLDER).iterdir())
    return second, cold(server, second), files


@pytest.fixture(scope="module", params=CASES)
def rig(request, start, tmp_path_factory):
    """A server that has been restarted."""
    family, folder = request.param, tmp_path_factory.mktemp("disk")
    settings = {"disk_dir": folder, "trace_log": folder / "trace.jsonl"}
    with start(family, "--shutdown-timeout", 30, **settings) as server:
        reply = server.ask(prompt := text(PROMPT_TOKENS, seed=0), REPLY_TOKENS)
        assert reply.report["computed"] == {"new": PROMPT_TOKENS}
    with start(family, **settings) as server:
        yield Rig(CASES[family], server, folder, prompt, reply)


def test_cold_run_agrees_with_transformers(rig):
    """The other tests compare vLLM with itself, and 0.36 runs with some ops of ours."""
    folder = httpx.get(f"{rig.server.url}/v1/models").json()["data"][0]["id"]
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.inference_mode():
        logits = model(torch.tensor([rig.prompt + rig.reply.tokens])).logits[0]
    expected = logits[PROMPT_TOKENS - 1 : -1].log_softmax(-1)[range(REPLY_TOKENS), rig.reply.tokens]
    error = (expected - torch.tensor(rig.reply.logprobs)).abs().mean()
    assert error < {"float32": 1e-3, "bfloat16": 0.1}[rig.case.dtype]


def test_turns_hit_after_a_restart(rig):
    again = check_hit(rig.server, rig.case, rig.prompt, rig.reply, PROMPT_TOKENS - 1)
    assert again.tokens == rig.reply.tokens
    assert {name[0] for name in again.report["moved_bytes"]} == set(rig.case.classes)
    second = rig.prompt + rig.reply.tokens + text(50, seed=1)
    check_hit(rig.server, rig.case, second, cold(rig.server, second), PROMPT_TOKENS - 1)


def test_next_turn_hits_after_a_reset(rig):
    second, expected, _ = after_a_turn(rig.server, rig.folder)
    before = rig.server.metric("warmturn:reused_tokens_total", tier="disk")
    # The connector gets no recurrent state of a reply, unless vLLM is told to keep it.
    least = PROMPT_TOKENS - 1 + REPLY_TOKENS * ("r" not in rig.case.classes)
    answer = check_hit(rig.server, rig.case, second, expected, least)
    rig.server.reset()
    after = rig.server.metric("warmturn:reused_tokens_total", tier="disk")
    assert after - before == answer.cached


def test_recurrent_state_is_kept_where_a_prompt_ends_inside_a_block(rig):
    if "r" not in rig.case.classes or rig.server.release < (0, 32):
        pytest.skip("hits end only on block boundaries")
    second, expected, _ = after_a_turn(rig.server, rig.folder)
    assert check_hit(rig.server, rig.case, second, expected, PROMPT_TOKENS).cached == PROMPT_TOKENS
    # A prompt that goes on with the first token of a reply takes the same steps as the reply did.
    for length in (rig.case.block + more for more in (1, 2, 37, rig.case.block - 1)):
        reply = rig.server.ask(prompt := text(length), REPLY_TOKENS)
        rest = replace(reply, tokens=reply.tokens[1:], logprobs=reply.logprobs[1:])
        answer = check_hit(rig.server, rig.case, prompt + reply.tokens[:1], rest, length)
        assert answer.cached == length


@pytest.mark.parametrize(("family", "unit"), [("granite", 16), ("qwen3_5", 40)])
def test_hit_ends_on_vllms_own_match_unit(start, release, tmp_path, family, unit):
    if release < (0, 36):
        pytest.skip("hits end only on block boundaries")
    case, end = CASES[family], 560
    with start(family, "--prefix-match-unit", unit, disk_dir=tmp_path) as server:
        first = server.ask(prompt := text(end + unit))
        assert check_hit(server, case, prompt, first, end).cached == end
        edited = prompt[: end + 3] + text(100)
        assert check_hit(server, case, edited, cold(server, edited), end).cached == end
        check_conversations(server, case)


@pytest.mark.parametrize("unit", [(), ("--prefix-match-unit", 16)], ids=["snapshot", "match_unit"])
def test_long_step_from_inside_a_block_leaves_no_wrong_state(start, release, unit):
    """The block in which it resumes must not be cached as if it held the state at its end."""
    if release < (0, 36):
        pytest.skip("on a CPU, a step of Granite's cannot be longer than a block")
    options = ("--max-num-batched-tokens", 1024, "--prefix-cache-retention-interval", "None", *unit)
    with start("granite", *options, host_cache="64MiB") as server:
        server.ask(prompt := text(150))
        server.reset()
        answer = server.ask(second := prompt + text(300))
        assert answer.cached == (144 if unit else 150)
        forks = [second[:end] + text(5) for end in range(192, len(second), 64)]
        answers = [answer, *map(server.ask, forks)]
        for prompt, answer in zip([second, *forks], answers, strict=True):
            check_same(answer, cold(server, prompt))


@pytest.mark.parametrize("letter", "fwr")
def test_zeroing_a_class_under_a_sound_checksum_shows(rig, letter):
    if letter not in rig.case.classes:
        pytest.skip("the model has none")
    second, expected, files = after_a_turn(rig.server, rig.folder)
    for file in [file for file in files if file.name.split("-")[1][0] == letter]:
        header = record.parse(encoded := np.fromfile(file, np.uint8))
        encoded[record.HEADER_BYTES :] = 0
        address = RecordAddress.named(file.name.partition("-")[2])
        record.seal(encoded, address, header.fingerprint, header.numerics_id)
        encoded.tofile(file)
    rig.server.reset()
    answer = rig.server.ask(second)
    assert answer.cached
    with pytest.raises(AssertionError):
        check_same(answer, expected)


def damage(files, letter):
    for file in [file for file in files if file.name.split("-")[1][0] == letter]:
        encoded = bytearray(file.read_bytes())
        encoded[-1] ^= 1
        file.write_bytes(encoded)


def check_recomputed(server, case, second, expected):
    server.reset()
    faults = server.metric("warmturn:tier_faults_total", kind="damaged")
    answer = server.ask(second)
    assert (answer.cached, answer.report["reused"]) == (0, {})
    assert answer.report["computed"]["load_failed"] >= PROMPT_TOKENS // case.block * case.block
    check_same(answer, expected)
    server.reset()
    assert server.metric("warmturn:tier_faults_total", kind="damaged") > faults
    check_hit(server, case, second, expected, len(second) - 1)  # it has been stored again


def test_damaged_record_gives_a_recompute(rig):
    second, expected, files = after_a_turn(rig.server, rig.folder)
    damage(files, rig.case.classes[-1])
    check_recomputed(rig.server, rig.case, second, expected)


def test_salts_share_nothing(rig):
    prompt = text(PROMPT_TOKENS)
    for salt, hits in (("a", False), ("b", False), (None, False), ("a", True)):
        rig.server.reset()
        assert bool(rig.server.ask(prompt, 1, cache_salt=salt).cached) == hits


def test_second_conversation_leaves_a_checkpoint_where_the_system_prompt_ends(rig):
    system = text(330)
    for _ in range(2):
        rig.server.reset()
        rig.server.ask(system + text(400), 1)
    third = system + text(400)
    check_hit(rig.server, rig.case, third, cold(rig.server, third), len(system))


def cancel(server, prompt, rng):
    """Hangs up at some point from its lookup to its reply."""
    body = server.body(prompt, 100, stream=True)
    timeout = httpx.Timeout(60, read=rng.choice([0.002, 0.01, 0.05, 0.3]))
    url = f"{server.url}/v1/completions"
    with (
        suppress(httpx.ReadTimeout),
        httpx.stream("POST", url, json=body, timeout=timeout) as reply,
    ):
        next(reply.iter_lines())


def check_conversations(server, case):
    system = text(200)

    def talk(seed):
        rng, history, turns = random.Random(seed), system + text(200), []
        for _ in range(4):
            history = history + text(rng.randrange(1, 90))
            history += text(-len(history) % case.step)
            if rng.random() < 0.6:
                cancel(server, history, rng)
            turns.append((history, answer := server.ask(history, rng.randrange(1, 30))))
            history = history + answer.tokens
        return turns

    with ThreadPoolExecutor(8) as threads:
        turns = [turn for each in threads.map(talk, range(8)) for turn in each]
    server.reset()
    loaded = [answer for _, answer in turns if answer.report["reused"].keys() - {"device"}]
    assert len(loaded) >= 4
    if "r" in case.classes and server.release >= (0, 32):
        assert sum(bool(answer.cached % case.block) for answer in loaded) >= 4
    for prompt, answer in turns:
        assert sum(answer.report["reused"].values()) == answer.cached
        check_same(answer, cold(server, prompt, len(answer.tokens)))


def test_eight_conversations_with_cancels_stay_right(rig):
    check_conversations(rig.server, rig.case)


def test_trace_log_can_be_planned(rig, tmp_path):
    rig.server.ask(rig.prompt, 1)
    rig.server.ask(rig.prompt, 1)
    shutil.copy(rig.folder / "trace.jsonl", tmp_path)
    model = httpx.get(f"{rig.server.url}/v1/models").json()["data"][0]["id"]
    plan = [sys.executable, "-m", "warmturn", "plan", tmp_path / "trace.jsonl", "--model", model]
    plan += ["--device-cache", "1GiB", "--policy", "adaptive", "--warmup", "0", "--json"]
    (run,) = json.loads(subprocess.check_output(plan))["runs"]
    assert run["reused"]["device"] >= PROMPT_TOKENS - 1


def test_by_default_records_are_verified_before_a_hit_is_claimed(start, tmp_path):
    """vLLM's own policy is to fail a request whose load has."""
    case = CASES["granite"]
    with start("granite", failure_policy=None, disk_dir=tmp_path) as server:
        assert "reads records before it claims a hit" in server.log.read_text()
        second, expected, files = after_a_turn(server, tmp_path)
        damage(files, "r")
        check_recomputed(server, case, second, expected)
        check_conversations(server, case)


def test_hit_needs_both_tensor_parallel_ranks(start, tmp_path):
    case, settings = CASES["gemma3"], {"disk_dir": tmp_path, "disk_cache": "64MiB"}
    halves = ("--tensor-parallel-size", 2, "--kv-cache-memory-bytes", case.cache_mib << 19)
    with start("gemma3", *halves, **settings) as server:
        second, expected, files = after_a_turn(server, tmp_path / "rank-1")
        assert server.metric("warmturn:capacity_bytes") == 64 << 20
        others = {file.name for file in (tmp_path / "rank-0" / SUBFOLDER).iterdir()}
        assert files
        assert not others & {file.name for file in files}
        damage(files, "w")
        check_recomputed(server, case, second, expected)
        check_conversations(server, case)


def test_second_server_resumes_from_redis_and_then_from_its_host(start):
    store, case = RedisStore(), CASES["granite"]
    store.start()
    try:
        with start("granite", remote_cache=store.url) as server:
            first = server.ask(prompt := text(PROMPT_TOKENS))
            server.reset()
        with start("granite", remote_cache=store.url, host_cache="64MiB") as server:
            check_hit(server, case, prompt, first, PROMPT_TOKENS, "remote")
            check_hit(server, case, prompt, first, PROMPT_TOKENS, "host")
            store.stop()
            check_conversations(server, case)
    finally:
        store.stop()


@pytest.mark.parametrize("way", ["reload_weights", "scale_a_norm"])
def test_no_state_outlives_a_change_of_the_weights(start, tmp_path, way):
    """The operator resets only vLLM's own cache."""
    path = os.pathsep.join([str(Path(__file__).with_name("editing")), vllm.VARIABLES["PYTHONPATH"]])
    options = ("--worker-extension-cls", "weight_editor.Editor")
    # 0.36's other way to reload refuses weights that have been packed for a CPU.
    variables = {"PYTHONPATH": path, "VLLM_RELOAD_MODE": "layerwise"}
    with start("llama", *options, variables=variables, disk_dir=tmp_path) as server:
        before = server.ask(prompt := text(PROMPT_TOKENS))
        check_hit(server, CASES["llama"], prompt, before, PROMPT_TOKENS - 1)
        body = {"method": way}
        if way == "reload_weights":
            model = models.make_model("llama", **CASES["llama"].config)
            model.model.layers[0].self_attn.v_proj.weight.data *= -1
            body["kwargs"] = {"weights_path": str(models.save(model, tmp_path / "tuned"))}
        response = httpx.post(f"{server.url}/collective_rpc", json=body, timeout=300)
        assert response.status_code == 200, server.log.read_text()[-6000:]
        server.reset()
        after = server.ask(prompt)
        assert after.cached == 0
        assert after.logprobs != pytest.approx(before.logprobs, abs=TOLERANCE)
        check_hit(server, CASES["llama"], prompt, after, PROMPT_TOKENS - 1)


def save_adapter(folder, seed):
    generator, stem = torch.Generator().manual_seed(seed), "base_model.model.model.layers.0"
    shapes = {"lora_A": (8, 64), "lora_B": (64, 8)}
    weights = {
        f"{stem}.self_attn.v_proj.{name}.weight": torch.randn(shape, generator=generator) / 4
        for name, shape in shapes.items()
    }
    folder.mkdir(exist_ok=True)
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"r": 8, "lora_alpha": 8, "target_modules": ["v_proj"], "peft_type": "LORA"}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def test_adapters_share_nothing_with_each_other_or_with_an_earlier_run(start, tmp_path):
    prompt, modules = text(PROMPT_TOKENS), [f"{name}={tmp_path / name}" for name in "ab"]
    options = ("--dtype", "bfloat16", "--enable-lora", "--lora-modules", *modules)
    for run in range(2):
        for seed, name in enumerate("ab"):
            save_adapter(tmp_path / name, 2 * run + seed)
        with start("llama", *options, disk_dir=tmp_path) as server:
            hits = []
            for fields in ({"model": "a"}, {"model": "b"}, {}, {"model": "a"}):
                hits.append(bool(server.ask(prompt, 1, **fields).cached))
                server.reset()
        assert hits == [False, False, run == 1, True]


@pytest.mark.parametrize("family", ["gemma3", "granite"])
def test_steps_that_are_scheduled_ahead_stay_right(start, family):
    path = os.pathsep.join(
        [str(Path(__file__).with_name("asynchronous")), vllm.VARIABLES["PYTHONPATH"]]
    )
    with start(
        family, "--async-scheduling", variables={"PYTHONPATH": path}, host_cache="64MiB"
    ) as server:
        config = httpx.get(f"{server.url}/server_info?config_format=json", timeout=300).json()
        assert config["vllm_config"]["scheduler_config"]["async_scheduling"]
        check_conversations(server, CASES[family])


def test_speculation_leaves_no_draft_in_a_record(start, release):
    if release >= (0, 36):
        pytest.skip("its model runner for CPUs without Triton cannot speculate")
    drafts = json.dumps({"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_max": 2})
    with start("gemma3", "--speculative-config", drafts, host_cache="64MiB") as server:
        check_conversations(server, CASES["gemma3"])
        assert server.metric("vllm:spec_decode_num_draft_tokens_total")


def test_unknown_kind_of_group_is_refused_by_name(request, tmp_path):
    """Llama 4 attends in chunks."""
    config = {"model_type": "llama4_text", "head_dim": 32, "attention_chunk_size": 64}
    config |= {"no_rope_layers": [1, 0, 1], "moe_layers": [], "intermediate_size_mlp": 88}
    config |= {"architectures": ["Llama4ForCausalLM"], "num_local_experts": 2}
    models.make_config("llama", **config).save_pretrained(tmp_path)
    models.save_tokenizer(tmp_path)
    options = ("--load-format", "dummy", "--kv-cache-memory-bytes", 16 << 20)
    options += ("--no-disable-hybrid-kv-cache-manager", *vllm_server.connector(host_cache="1MiB"))
    command = vllm_server.command(request.config.getoption("--vllm"), tmp_path, *options)
    with pytest.raises(AssertionError), vllm.serving(command, log := tmp_path / "log"):
        pass
    assert "ChunkedLocalAttention" in log.read_text().rpartition("WarmturnConnector: ")[2][:200]
