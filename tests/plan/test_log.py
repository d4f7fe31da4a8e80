"""The server's own trace log, and the plan of it."""

import json
import subprocess
from collections import Counter
from pathlib import Path
from random import Random

import pytest

from tests.support.rig import tokens
from tests.support.server import COMMAND, serving
from tests.support.talk import ask, system, user
from warmturn.cache.layout import Layout
from warmturn.cache.tree import common_prefix
from warmturn.errors import SetupError
from warmturn.plan.paged_device import with_server_geometry
from warmturn.plan.setup import Setup
from warmturn.plan.tables import CAUSES
from warmturn.plan.units import round_size_up
from warmturn.workload.traces import read_trace

POOL = "1000KiB"


def plan(log, model, *options):
    command = [*COMMAND, "plan", log, "--model", model, "--json", *options]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def converse(client, turns):
    """Six conversations take turns unevenly, and now and then edit or regenerate."""
    rng, served = Random(0), []

    def text(words):
        return " ".join(rng.choices(["red", "green", "blue", "tall", "small"], k=words))

    shared, histories = system(text(20)), {}
    for _ in range(turns):
        index = min(rng.randrange(6), rng.randrange(6))
        history = histories.get(index, [])
        if len(history) > 12 or not history:
            history = [shared, user(text(40))]
        elif (draw := rng.random()) < 0.1:
            history = history[:-1]
        else:
            history = [*history[: -2 if draw < 0.2 else None], user(text(rng.randint(2, 12)))]
        reply = client.chat.completions.create(model="m", messages=history, max_tokens=12, seed=0)
        histories[index] = [
            *history,
            {"role": "assistant", "content": reply.choices[0].message.content},
        ]
        served.append(reply.cache_report)
    return served


@pytest.mark.parametrize("policy", ["adaptive", "lru"])
@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"])
def test_plan_predicts_a_live_server_under_pressure(family, policy, folder_of, tmp_path):
    log, options = tmp_path / "log.jsonl", ("--device-cache", POOL, "--policy", policy)
    with serving(folder_of(family), "--device", "cpu", "--trace-log", log, *options) as server:
        reports = converse(server.client(), turns=150)
    reused = sum(sum(report["reused"].values()) for report in reports)
    evicted = sum(report["computed"].get("evicted", 0) for report in reports)
    assert evicted > 0.05 * reused > 0
    (run,) = plan(log, folder_of(family), *options)["runs"]
    assert run["requests"] == len(reports)
    assert run["reused"]["device"] == pytest.approx(reused, rel=0.01)
    # A host tier that can hold nothing changes nothing, and a large one loses nothing.
    runs = plan(log, folder_of(family), *options, "--host-cache", "0,1KiB,1GiB")["runs"]
    none, tiny, large = ((+Counter(each["reused"]), each["computed"]) for each in runs)
    assert none == tiny == (run["reused"], run["computed"])
    assert large[0].total() > reused + 0.8 * evicted


@pytest.mark.parametrize("family", ["llama", "gemma3", "all_three"])
def test_default_sizes_and_targets_suit_the_server_that_wrote_the_log(
    family, make_rig, folder_of, tmp_path
):
    """Eight chats of two turns, and a long request whose reply just begins a page."""
    rig = make_rig(family, trace_log=tmp_path / "log")
    tickets = [rig.run(tokens(300, seed)) for seed in range(8)]
    tickets += [rig.run(first.history + tokens(9)) for first in tickets]
    tickets.append(rig.run(long := tokens(1017)))
    reused = sum(ticket.cached for ticket in tickets)
    rig.close()
    found = plan(tmp_path / "log", folder_of(family), "--policy", "lru", "--target-hit-rate", "1%")
    assert found["runs"][0]["reused"]["device"] < found["runs"][-1]["reused"]["device"] == reused
    assert not any(run["oversized_requests"] for run in found["runs"])
    (target,) = found["targets"]
    assert len(make_rig(family, device_cache=target["size_bytes"]).run(long).reply) == 8
    assert found["least_device_cache_bytes"] < 1.01 * rig.pool.geometry.request_bytes(1025)


@pytest.mark.parametrize(
    ("family", "dtype"), [("glm5", "fp8"), ("deepseek_v4", "int8"), ("kimi_k3", "bfloat16")]
)
def test_plan_of_a_frontier_models_log_counts_as_its_server_did(
    family, dtype, make_rig, folder_of, tmp_path
):
    rig = make_rig(family, kv_cache_dtype=dtype, trace_log=tmp_path / "log")
    first = rig.run(tokens(101))
    second = rig.run(first.history + tokens(140))
    rig.close()
    found = plan(tmp_path / "log", folder_of(family), "--policy", "lru", "--device-cache", "8MiB")
    assert found["runs"][0]["reused"]["device"] == second.cached > 101
    assert any(f"with {dtype} KV" in note for note in found["notes"])
    needed = rig.pool.geometry.request_bytes(len(second.history))
    assert found["least_device_cache_bytes"] == round_size_up(needed)


def logged(make_rig, path, *prompts):
    rig = make_rig("llama", trace_log=path)
    lines = [rig.run(prompt, salt=salt).history[:-1] for prompt, salt in prompts]
    rig.close()
    return lines


def test_log_is_exact_to_the_token_and_keeps_salts_apart(make_rig, tmp_path):
    prompts = (tokens(100), None), (tokens(100)[:45] + tokens(30), None), (tokens(100), "other")
    lines = logged(make_rig, tmp_path / "log", *prompts)
    first, second, third = read_trace(tmp_path / "log").entries
    assert [len(each.all_ids) for each in (first, second, third)] == list(map(len, lines))
    assert common_prefix(first.all_ids, second.all_ids) == 45
    assert first.salt == second.salt != third.salt


def test_log_holds_no_text_and_no_hash_that_can_be_recomputed(make_rig, tmp_path):
    for _ in range(2):
        rig = make_rig("llama", trace_log=tmp_path / "log")
        ask(rig, [user("swordfish")], "swordfish", name="swordfish", salt="swordfish")
        rig.close()
    text = (tmp_path / "log").read_text()
    first, second = map(json.loads, text.splitlines())
    assert "swordfish" not in text
    assert first["tokens"] == second["tokens"]
    assert not {*first["hash_ids"], first["salt"]} & {*second["hash_ids"], second["salt"]}
    assert not {*first["token_hashes"].values()} & {*second["token_hashes"].values()}


def test_log_without_its_first_lines_matches_whole_pages(make_rig, tmp_path):
    logged(make_rig, tmp_path / "log", *((tokens(100) + tokens(40, n), None) for n in range(3)))
    (tmp_path / "tail").write_text("".join((tmp_path / "log").read_text().splitlines(True)[:0:-1]))
    trace = read_trace(tmp_path / "tail")
    assert common_prefix(*(each.all_ids for each in trace.entries)) == 100
    assert "3 pages" in trace.notes[0]


def test_version_1_still_opens():
    first, second = read_trace(Path(__file__).with_name("log-1.jsonl")).entries
    assert (first.prompt_tokens, len(first.all_ids), second.prompt_tokens) == (40, 47, 53)
    assert common_prefix(first.all_ids, second.all_ids) == 47


def test_version_1_with_every_kind_of_line_is_planned_as_it_was_served():
    """Never make this fixture again. The figures are those of the server that wrote it."""
    log = Path(__file__).with_name("log-1-every-kind.jsonl")
    kinds = {event.kind for events in read_trace(log).events.values() for event in events}
    assert kinds == {"idle", "hint", "retire", "reset"}
    model = Path(__file__).parents[1] / "offload/format-1/model"
    (run,) = plan(log, model, "--device-cache", "24MiB", "--policy", "adaptive")["runs"]
    assert (run["reused"], run["idle_tokens"]) == ({"device": 66}, 23)
    assert +Counter(run["computed"]) == {"new": 255, "prompt_logprobs": 68}
    assert (
        +Counter(run["computed"])
    ).keys() <= CAUSES.keys()  # so that the tables have a column for each


@pytest.mark.parametrize("dtype", ["int8", "fp8"])
def test_log_of_quantised_kv_is_counted_as_its_server_did(dtype, make_rig, folder_of, tmp_path):
    rig = make_rig("gemma4", kv_cache_dtype=dtype, trace_log=tmp_path / "log")
    rig.run(tokens(50))
    rig.close()
    trace = read_trace(tmp_path / "log")
    setup, _ = with_server_geometry(Setup(Layout(1)), trace, str(folder_of("gemma4")))
    assert (setup.server.kv_cache_dtype, setup.layout) == (dtype, rig.pool.geometry.layout)


def test_later_version_is_refused_by_line(tmp_path):
    (tmp_path / "log").write_text('\n{"warmturn_trace": 2}')
    with pytest.raises(SetupError, match="line 2: this release reads version 1"):
        read_trace(tmp_path / "log")


def test_log_that_cannot_be_written(make_rig, tmp_path, caplog):
    with pytest.raises(SetupError, match="cannot write to --trace-log"):
        make_rig("llama", trace_log=tmp_path / "missing/log")
    rig = make_rig("llama", trace_log=tmp_path / "log")
    (tmp_path / "log").unlink()
    (tmp_path / "log").mkdir()
    assert rig.run(rig.run(tokens(50)).history).cached == 57
    rig.close()
    assert caplog.text.count("are being lost") == 1


def test_scored_prompts_resets_and_stop_strings_are_replayed(make_rig, folder_of, tmp_path):
    rig = make_rig("qwen3_5", trace_log=tmp_path / "log", device_cache=POOL)
    first = ask(rig, [user("Hello.")], "One STOP two", stop="STOP")
    tickets = [first, rig.run(first.history[:-3] + tokens(9))]
    assert tickets[1].cached > len(first.prompt)
    tickets.append(rig.run(first.prompt, score_prompt=True))
    rig.engine.reset_cache()
    tickets.append(rig.run(first.history))
    rig.close()
    (run,) = plan(
        tmp_path / "log", folder_of("qwen3_5"), "--device-cache", POOL, "--policy", "adaptive"
    )["runs"]
    assert run["reused"]["device"] == sum(ticket.cached for ticket in tickets)


def test_a_host_tier_that_holds_nothing_remembers_nothing_of_before_a_reset(
    make_rig, folder_of, tmp_path
):
    rig = make_rig("qwen3_5", trace_log=tmp_path / "log")
    first = rig.run(tokens(100))
    rig.engine.reset_cache()
    assert rig.run(first.history).report["computed"] == {"new": 108}
    rig.close()
    options = "--device-cache", POOL, "--host-cache", "0,1", "--policy", "adaptive"
    runs = plan(tmp_path / "log", folder_of("qwen3_5"), *options)["runs"]
    assert [+Counter(run["computed"]) for run in runs] == [{"new": 208}] * 2
