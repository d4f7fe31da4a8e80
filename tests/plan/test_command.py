import json
import os
import pty
import re
import signal
import subprocess
import sys
from contextlib import suppress

import numpy as np
import psutil
import pytest

from tests.support import models
from tests.support.planning import KIB, output_of, run_plan, write_inputs, write_model
from tests.support.server import COMMAND
from tests.support.traces import conversation, lines, request
from warmturn.cache.layout import Layout
from warmturn.plan.default_sizes import working_set_bytes
from warmturn.plan.least_size import least_device_bytes
from warmturn.plan.search import INFINITE_BYTES, SizeSearch
from warmturn.plan.setup import Case, Setup
from warmturn.plan.sizing import read_sizing
from warmturn.plan.totals import RunTotals
from warmturn.plan.units import count_text, size_text, time_text
from warmturn.sizes import parse_size
from warmturn.workload.trace import TraceEntry
from warmturn.workload.traces import read_trace

PROMPT_TOKENS = 4 * 261


@pytest.fixture
def folder(tmp_path):
    write_inputs(tmp_path)
    return tmp_path


def planned(folder, options, **others):
    return json.loads(output_of(folder, f"{options} --json", **others))


def nonzero(counts):
    return {key: count for key, count in counts.items() if count}


def refusal(done):
    assert (done.returncode, done.stdout) == (2, "")
    (line,) = done.stderr.splitlines()
    return line


def write_policy(folder, body, name="own.py"):
    head = "import os, time\nfrom warmturn.policy import Policy\nclass Own(Policy):\n"
    (folder / name).write_text(f"{head}    def priority(self, candidate):\n        {body}\n")


def test_json_has_a_run_for_each_size_and_policy(folder):
    plan = planned(folder, "--device-cache 512KiB,256KiB --policy lru,clairvoyant")
    assert plan["model"].items() >= {
        ("full_bytes_per_token", KIB),
        ("window_bytes_per_token", 0),
        ("window", None),
        ("recurrent_bytes", 0),
    }
    assert plan["trace"] == {
        "path": "trace.jsonl",
        "format": "WEKA",
        "requests": 4,
        "conversations": 2,
        "prompt_tokens": PROMPT_TOKENS,
        "span_s": 30,
    }
    assert [(run["device_cache_bytes"] // KIB, run["policy"]) for run in plan["runs"]] == [
        (256, "lru"),
        (256, "clairvoyant"),
        (512, "lru"),
        (512, "clairvoyant"),
    ]
    small, _, large, _ = plan["runs"]
    assert (small["reused"], small["hit_rate"]) == ({"device": 0}, 0)
    assert nonzero(small["computed"]) == {"new": 532, "evicted": 512}
    assert (large["reused"], large["hit_rate"]) == ({"device": 512}, 512 / PROMPT_TOKENS)
    assert nonzero(large["computed"]) == {"new": 532}
    assert (large["prompt_tokens"], large["prefill_s"]) == (PROMPT_TOKENS, 0.0532)
    assert (large["rebuilt_tokens"], large["moved_bytes"], large["ttft_s"]) == (0, {}, None)
    assert (small["oversized_requests"], large["oversized_requests"]) == (4, 0)
    assert plan["notes"][-1].endswith("counted here: 4 at 256 KiB.")
    assert plan["least_device_cache_bytes"] == 320 * KIB  # 9 pages, and one for a copy


def test_warmup_is_left_out(folder):
    (run,) = planned(folder, "--device-cache 1MiB --policy lru --warmup 0.5")["runs"]
    assert (run["requests"], run["prompt_tokens"], run["reused"]) == (2, 522, {"device": 512})


def test_lower_tiers_report_their_traffic(folder):
    sizes = "--device-cache 256KiB --host-cache 0,1MiB --disk-cache 1MiB"
    speeds = "--host-speed 16MiB/s --disk-speed 8MiB --prefill-speed 100"
    disk, both = planned(folder, f"{sizes} {speeds} --policy lru")["runs"]
    half = {"full": 512 * KIB}
    assert disk["reused"] == {"device": 0, "disk": 512}
    assert disk["loaded_bytes"] == disk["stored_bytes"] == {"disk": half}
    assert (disk["transfer_s"], disk["prefill_s"]) == (1 / 8, 5.32)
    assert disk["disk_write_bytes_per_day"] == 512 * KIB * 86400 // 30
    assert both["reused"] == {"device": 0, "host": 512, "disk": 0}
    assert (both["moved_bytes"], both["loaded_bytes"]) == (half, {"host": half, "disk": {}})
    assert both["stored_bytes"] == {"host": half, "disk": half}
    assert both["transfer_s"] == 1 / 16 + 0.5 / 8


def test_trace_of_one_moment_has_no_daily_rate(folder):
    (folder / "trace.jsonl").write_bytes(lines(conversation(request(0, 4))))
    (run,) = planned(folder, "--device-cache 1MiB --disk-cache 1MiB --policy lru")["runs"]
    assert run["stored_bytes"] == {"disk": {"full": 256 * KIB}}
    assert run["disk_write_bytes_per_day"] is None


def test_closed_loop_gives_throughput_and_waits(folder):
    """Each takes 52.2 s to prefill and 1 s to decode, and the three arrive together."""
    together = (conversation(request(0, 4), id=name) for name in "abc")
    (folder / "trace.jsonl").write_bytes(lines(*together))
    options = "--device-cache 1MiB --policy lru --replay closed-loop"
    (run,) = planned(folder, f"{options} --prefill-speed 5 --decode-speed 9")["runs"]
    assert run["ttft_s"] == {"p50": 104.4, "p95": 156.6, "max": 156.6}
    assert run["turns_per_s"] == round(3 / 157.6, 6)


def test_rebuilt_tokens_are_prefill_work(folder):
    kinds = ["sliding_attention", "full_attention"]
    write_model(folder, "gpt_oss", 2, sliding_window=33, layer_types=kinds)
    options = "--device-cache 320KiB --host-cache 1MiB --policy lru --window-offload"
    (rebuilt,) = planned(folder, f"{options} rebuild")["runs"]
    assert (rebuilt["rebuilt_tokens"], rebuilt["prefill_s"]) == (2 * 32, (532 + 64) / 10_000)
    (stored,) = planned(folder, f"{options} store")["runs"]
    assert (stored["rebuilt_tokens"], stored["moved_bytes"]["window"]) == (0, 2 * 64 * KIB)


def test_window_beside_recurrent_state_cannot_be_rebuilt(folder):
    write_model(folder, "deepseek_v4", 4)
    assert "rebuild is not possible" in refusal(run_plan(folder, "--window-offload rebuild"))


def test_model_without_full_kv_is_planned(folder):
    write_model(folder, "mistral", sliding_window=64)
    plan = planned(folder, "--policy lru --window-offload store")
    assert plan["model"]["full_bytes_per_token"] == 0
    assert plan["runs"][-1]["reused"] == {"device": 512}


def test_dtype_and_ranks_change_the_sizes(folder):
    write_model(folder, num_attention_heads=4)  # its one KV head is copied to each rank
    plan = planned(folder, "--device-cache 1MiB --kv-cache-dtype fp8 --tensor-parallel-size 4")
    assert plan["model"]["full_bytes_per_token"] == 4 * KIB // 2
    assert "Sizes and speeds are totals over all 4 ranks." in plan["notes"]


@pytest.mark.parametrize(("given", "block_tokens", "reused"), [(192, 192, 384), ("vllm", 64, 512)])
def test_state_is_kept_in_whole_blocks(folder, given, block_tokens, reused):
    plan = planned(folder, f"--device-cache 1MiB --policy lru --block-size {given}")
    assert plan["settings"]["block_tokens"] == block_tokens
    assert plan["runs"][0]["reused"] == {"device": reused}


def test_default_sizes_surround_the_working_set(folder):
    runs = planned(folder, "")["runs"]
    assert [run["policy"] for run in runs] == ["adaptive", "lru"] * 5
    assert [run["device_cache_bytes"] // KIB for run in runs[::2]] == [320, 428, 572, 766, 1024]


def test_default_sizes_are_powers_of_two_where_a_server_can_run_them(folder):
    many = (conversation(request(n, 4), request(100 + n, 4), id=str(n)) for n in range(16))
    (folder / "trace.jsonl").write_bytes(lines(*many))
    runs = planned(folder, "--policy lru")["runs"]
    assert [run["device_cache_bytes"] // KIB for run in runs] == [512, 1024, 2048, 4096, 8192]


def test_working_set_is_what_is_needed_at_one_time(folder):
    """At 20 s: a's first 3 blocks, which it will use again, and b's 2. a's fourth is dead."""
    first = conversation(request(0, 3), request(10, 4), request(30, [1, 2, 3, 9]))
    second = conversation(request(20, 2), id="b")
    (folder / "trace.jsonl").write_bytes(lines(first, second))
    entries = read_trace(folder / "trace.jsonl").entries
    assert working_set_bytes(entries, Layout(1)) == 5
    assert working_set_bytes(entries, Layout(1, recurrent_bytes=100)) == 205


@pytest.mark.parametrize("sizes", ["", "--device-cache 3KiB", "--device-cache 1GiB"])
def test_target_is_the_smallest_size_that_reaches_it(folder, sizes):
    plan = planned(folder, f"{sizes} --policy lru --target-hit-rate 49%")
    (target,) = plan["targets"]
    assert 512 * KIB <= target["size_bytes"] <= 512 * KIB * 1.02
    assert (target["target_hit_rate"], target["hit_rate"]) == (0.49, 512 / PROMPT_TOKENS)
    assert target["size_bytes"] in [run["device_cache_bytes"] for run in plan["runs"]]


@pytest.mark.parametrize("sizes", ["", "--device-cache 256KiB", "--host-cache 1MiB"])
def test_target_is_never_too_small_for_the_longest_request(folder, sizes):
    (folder / "trace.jsonl").write_bytes(lines(conversation(request(0, 1), request(10, 4))))
    plan = planned(folder, f"{sizes} --policy lru --target-hit-rate 10%")
    assert [target["size_bytes"] for target in plan["targets"]] == [320 * KIB]
    assert plan["notes"][-1].startswith("No target is below 320 KiB")


@pytest.mark.parametrize("family", models.FAMILIES)
def test_least_size_from_a_config_is_enough_for_the_server(family, folder_of, make_rig):
    rig = make_rig(family, kv_cache_dtype="bfloat16")
    setup = Setup(read_sizing(str(folder_of(family))).layout)
    for tokens in (1, 31, 32, 33, 1000):
        needed = rig.pool.geometry.request_bytes(tokens + 9)
        entry = TraceEntry(0, np.zeros(tokens, np.int32), tokens, tokens, 9)
        assert (
            needed
            <= least_device_bytes(setup, [entry])
            < 1.02 * needed + setup.layout.recurrent_bytes
        )


def test_target_out_of_reach_gives_the_ceiling(folder):
    options = "--device-cache 64KiB --policy lru --target-hit-rate 0.5"
    plan = planned(folder, options)
    assert [(t["size_bytes"], t["hit_rate"]) for t in plan["targets"]] == [(None, 512 / 1044)]
    assert [run["device_cache_bytes"] for run in plan["runs"]] == [64 * KIB]
    assert "out of reach: an infinite device cache gives 49.04%" in output_of(folder, options)


def test_target_sizes_a_lower_tier_behind_each_device(folder):
    """No server runs these requests in 128 KiB, so that size has no answer."""
    options = "--policy lru --target-hit-rate 0.49 --target-tier host --device-cache 128KiB"
    assert "needs 320 KiB" in refusal(run_plan(folder, options))
    small, large = planned(folder, f"{options},320KiB,1MiB")["targets"]
    assert (small["beside"], small["size_bytes"]) == ({"device": 320 * KIB}, 512 * KIB)
    assert (large["beside"], large["size_bytes"]) == ({"device": 1024 * KIB}, 0)


@pytest.mark.parametrize("needed", [2**33 + 1, 12_345_678_901, 2**34 - 1, 5 * 2**33])
def test_search_takes_few_replays_and_answers_with_a_size_that_prints_exactly(needed):
    def run(case):
        result = RunTotals(case, prompt_tokens=1)
        result.reused["device"] = int(case.sizes[0] >= needed)
        return result

    search = SizeSearch(Case("lru", (INFINITE_BYTES, 0, 0)), 0.9)
    runs = [run(Case("lru", (size, 0, 0))) for size in (2**33, 2**34)]
    while case := search.next_case(runs):
        runs.append(run(case))
    found = search.answer(runs).case.sizes[0]
    assert needed <= found <= needed * 1.02
    assert parse_size(size_text(found)) == found
    assert len(runs) - 2 <= (6 if needed < 2**34 else 9)


def test_output_does_not_depend_on_jobs_or_on_hashing(folder):
    options = "--host-cache 0,1MiB --target-hit-rate 0.4 --replay closed-loop --json --jobs"
    alone = output_of(folder, f"{options} 1", PYTHONHASHSEED="1")
    assert alone == output_of(folder, f"{options} 3", PYTHONHASHSEED="2")


def test_options_are_environment_variables(folder):
    variables = {"DEVICE_CACHE": "1MiB", "POLICY": "lru", "JSON": "1", "TARGET_HIT_RATE": "1"}
    plan = json.loads(output_of(folder, "", **{f"WARMTURN_{k}": v for k, v in variables.items()}))
    assert [(run["policy"], run["device_cache_bytes"]) for run in plan["runs"]] == [("lru", 2**20)]
    assert plan["targets"][0]["target_hit_rate"] == 1


def test_sweep_opens_the_trace_as_often_as_one_run_and_never_imports_torch(folder):
    """The hook is inherited by the workers."""
    script = """if True:
        import os, sys
        def hook(event, arguments):
            if event in ("open", "import") and str(arguments[0]) in ("trace.jsonl", "torch"):
                os.write(2, f"{arguments[0]} ".encode())
        sys.addaudithook(hook)
        from warmturn.cli import main
        try:
            main()
        finally:
            assert "torch" not in sys.modules
    """
    for options in ("--device-cache 1MiB --policy lru", "--target-hit-rate 0.4 --html plan.html"):
        done = run_plan(folder, options, command=[sys.executable, "-c", script])
        assert (done.returncode, done.stderr) == (0, "trace.jsonl ")


def test_what_a_policy_prints_stays_out_of_the_json(folder):
    write_policy(folder, "return print('thinking') or 0")
    done = run_plan(folder, "--device-cache 1MiB --policy own.py:Own --json")
    assert json.loads(done.stdout)["runs"][0]["reused"] == {"device": 512}
    assert "thinking" in done.stderr


@pytest.mark.parametrize(
    ("body", "named"), [("1 / 0", "line 5: ZeroDivisionError"), ("os._exit(1)", "ended early")]
)
def test_fault_in_a_worker_is_one_line(folder, body, named):
    write_policy(folder, body)
    assert named in refusal(run_plan(folder, "--policy lru,own.py:Own --html plan.html"))
    assert not (folder / "plan.html").exists()


def test_interrupt_ends_the_workers_quietly(folder):
    write_policy(folder, "os.write(2, b'%d\\n' % os.getpid()), time.sleep(600)")
    arguments = ["plan", "trace.jsonl", "--model", ".", "--policy", "own.py:Own", "--jobs", "1"]
    with subprocess.Popen(
        [*COMMAND, *arguments],
        cwd=folder,
        stderr=subprocess.PIPE,
        process_group=0,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        worker = int(process.stderr.readline())
        os.killpg(process.pid, signal.SIGINT)
        assert (process.wait(), process.stderr.read()) == (130, b"")
    assert not psutil.pid_exists(worker)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ("--device-cache lots", "--device-cache: 'lots'"),
        ("--device-cache 1GiB,0", "too small"),
        ("--device-cache=", "--device-cache needs"),
        ("--host-cache 1G,,2G", "--host-cache needs"),
        ("--disk-cache " + "9" * 400, "too large"),
        ("--policy ,", "--policy needs"),
        ("--policy lru,fifo", "clairvoyant"),
        ("--policy absent.py:Own", "no file absent.py"),
        ("--warmup 1", "--warmup"),
        ("--warmup nan", "--warmup"),
        ("--target-hit-rate 90", "90%"),
        ("--target-hit-rate nan", "--target-hit-rate"),
        ("--target-hit-rate 0.9 --target-tier disk", "--device-cache"),
        ("--target-ttft soon", "such as 2s"),
        ("--target-ttft inf", "--target-ttft"),
        ("--target-ttft 1 --target-hit-rate 0.5", "not both"),
        ("--target-ttft 1 --policy clairvoyant", "cannot foresee"),
        ("--target-ttft 1 --replicas 3 --max-replicas 2", "--max-replicas"),
        ("--max-hold-back nan", "--max-hold-back"),
        ("--prefill-doubling 0", "--prefill-doubling"),
        ("--prefill-speed nan", "--prefill-speed"),
        ("--decode-speed 0", "--decode-speed"),
        ("--disk-speed 0", "--disk-speed"),
        ("--block-size 0", "--block-size"),
        ("--replay fast", "closed-loop"),
        ("--kv-cache-dtype int3", "fp8"),
        ("--html absent/plan.html", "cannot write absent/plan.html"),
        ("--html .", "cannot write ."),
        ("--html trace.jsonl", "would overwrite"),
        ("", "absent.jsonl"),
    ],
    ids=lambda value: value[:40],
)
def test_usage_error_is_one_line_and_comes_before_the_trace_is_read(folder, options, named):
    assert named in refusal(run_plan(folder, options, trace="absent.jsonl"))


def test_table_shows_traffic_only_with_lower_tiers(folder):
    alone = output_of(folder, "--device-cache 256KiB --policy lru")
    assert re.search(r"rate +New +Evicted +time *\n256 KiB +lru +0.0% +532 +512 +104 ms", alone)
    assert "Traffic" not in alone
    assert re.search(r"Hit rate +Reused tokens over all prompt tokens", alone)
    tiered = output_of(folder, "--device-cache 256KiB --host-cache 1MiB --policy lru")
    assert re.search(r"\n256 KiB +1 MiB +lru +512 KiB +512 KiB +0 ms", tiered)


@pytest.mark.parametrize(("width", "parts"), [(80, 2), (120, 1)])
def test_wide_table_goes_on_below_with_every_figure_whole(folder, width, parts):
    sizes = "--device-cache 256KiB --host-cache 1MiB --disk-cache 1MiB"
    text = output_of(folder, f"{sizes} --policy lru-interval", COLUMNS=str(width))
    rows = re.findall(r"256 KiB +1 MiB +1 MiB +lru-interval(.*)", text.partition("Traffic")[2])
    assert len(rows) == parts
    assert " ".join("".join(rows).split()) == "512 KiB 512 KiB 0 512 KiB 1.41 GiB 0 ms"


def test_names_are_not_markup(folder):
    write_policy(folder, "return 0", name="[red]:x:.py")
    (folder / "trace.jsonl").rename(folder / (trace := "[bold]\x1b\udcff.jsonl"))
    options = "--device-cache 1MiB --policy [red]:x:.py:Own --target-hit-rate 1"
    text = output_of(folder, options, trace=trace)
    assert "[bold]??.jsonl" in text
    assert text.count("[red]:x:.py:Own") == 2


def test_terminal_gets_a_bar_on_standard_error(folder):
    ours, theirs = pty.openpty()
    arguments = [*COMMAND, "plan", "trace.jsonl", "--model", ".", "--json"]
    env, shown = os.environ | {"TERM": "xterm"}, b""
    with subprocess.Popen(
        arguments, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=theirs
    ) as process:
        os.close(theirs)
        with suppress(OSError):  # which is how Linux says that it has ended
            while data := os.read(ours, 4096):
                shown += data
        os.close(ours)
        assert len(json.load(process.stdout)["runs"]) == 10
    assert re.search(rb"Replaying.*100%", shown)


def test_log_gets_lines_of_progress_from_a_long_replay(folder):
    turns = (request(10 * index, 1) for index in range(1000))
    (folder / "trace.jsonl").write_bytes(lines(conversation(*turns)))
    done = run_plan(folder, "--device-cache 1MiB --policy lru --json")
    assert json.loads(done.stdout)["trace"]["requests"] == 1000
    shares = re.findall(r"Replaying: (\d+)% of 1,000 requests", done.stderr)
    assert (shares[0], shares[-1]) == ("0", "100")
    assert "\x1b" not in done.stderr


def test_block_size_takes_a_suffix(folder):
    plan = planned(folder, "--device-cache 8MiB --policy lru --block-size 1K")
    assert plan["settings"]["block_tokens"] == 1024


def test_short_forms_round_into_the_next_unit():
    counts = [0, 999, 1049, 999_600, 1_406_685_398]
    assert [count_text(each) for each in counts] == ["0", "999", "1.05k", "1M", "1.41B"]
    assert [time_text(s) for s in (0.0416, 90, 150, 9000)] == ["42 ms", "90 s", "2.5 min", "2.5 h"]


@pytest.mark.slow
def test_replicas_behind_the_routers_policy_beat_round_robin(folder):
    def run(options):
        plan = planned(folder, f"--device-cache 64MiB --policy lru {options}", trace="")
        return plan["runs"][0]

    for replay in ("recorded", "closed-loop"):
        options = f"--no-peer-cache --replay {replay} --prefill-speed 1e6 --replicas"
        one, ours = run(f"{options} 1"), run(f"{options} 4")
        spread = run(f"{options} 4 --routing round-robin")
        assert ours["hit_rate"] > max(one["hit_rate"], spread["hit_rate"])
        assert 1 < ours["busiest_over_mean"] < 1.3
        assert spread["computed"]["other_replica"] > 5 * ours["computed"].get("other_replica", 0)
        assert sum(ours["computed"].values()) + ours["reused"]["device"] == one["prompt_tokens"]


@pytest.mark.parametrize("replay", ["recorded", "closed-loop"])
def test_replicas_that_share_histories_recompute_less_and_report_their_traffic(replay, folder):
    """Some conversations grow faster than others, so some replicas fill while others have room."""
    growing = (
        conversation(*(request(n + 20 * t, 2 + t * (n % 4)) for t in range(8)), id=str(n))
        for n in range(12)
    )
    (folder / "trace.jsonl").write_bytes(lines(*growing))
    options = f"--device-cache 2500KiB --policy adaptive --replicas 4 --replay {replay}"
    (shared,) = planned(folder, options)["runs"]
    (apart,) = planned(folder, f"{options} --no-peer-cache")["runs"]
    spread = f"{options} --routing round-robin"
    assert planned(folder, spread)["runs"][0]["reused"]["peer"] > 0
    assert shared["hit_rate"] > apart["hit_rate"]
    assert sum((shared["reused"] | shared["computed"]).values()) == shared["prompt_tokens"]
    lent, spilled = (sum(shared[way]["peer"].values()) for way in ("loaded_bytes", "stored_bytes"))
    assert spilled > 0
    assert shared["peer_bytes_per_s"] == round((lent + spilled) / shared["span_s"])
    assert (apart["peer_bytes_per_s"], list(apart["reused"])) == (0, ["device"])


def test_prefill_slows_with_depth(folder):
    """A token's weights take 256 * 1792 multiply-adds, and each token before it adds 512."""
    write_model(folder, intermediate_size=256)
    options = "--device-cache 1MiB --policy lru"
    assert planned(folder, options)["speeds"]["prefill_doubling_tokens"] == 896
    (run,) = planned(folder, f"{options} --prefill-doubling 50")["runs"]
    work = 2 * 261 * (1 + 130.5 / 50) + 2 * 5 * (1 + 258.5 / 50)
    assert (run["prefill_work"], run["prefill_s"]) == (round(work), round(work / 10_000, 6))
    assert planned(folder, f"{options} --prefill-doubling none")["runs"][0]["prefill_work"] == 532


def test_fewest_replicas_that_meet_a_first_token_target(folder):
    """Five arrive together and each takes 1 s to prefill, so three replicas are done in 2 s."""
    together = (conversation(request(0, 4), id=name) for name in "abcde")
    (folder / "trace.jsonl").write_bytes(lines(*together))
    options = "--device-cache 128KiB,2MiB --policy lru --prefill-speed 261 --target-ttft"
    plan = planned(folder, f"{options} 2500ms --html plan.html")
    (fleet,) = plan["fleets"]  # The smaller cache could not run a request.
    assert fleet.items() >= {("replicas", 3), ("ttft_p95_s", 2), ("target_ttft_s", 2.5)}
    assert fleet["sizes"] == {"device": 2048 * KIB}
    assert [run["replicas"] for run in plan["runs"]] == [1, 1, 3]
    assert "3 replicas with 2 MiB device: 2 s" in (folder / "plan.html").read_text()
    assert planned(folder, f"{options} 2.5 --replicas 8")["fleets"] == [fleet]
    text = output_of(folder, f"{options} 0.5s --max-replicas 6")
    assert "out of reach of 6 replicas with 2 MiB device: 1 s" in text


def test_replicas_have_a_report_but_no_clairvoyant(folder):
    assert "2 replicas" in output_of(folder, "--replicas 2 --html plan.html")
    assert "clairvoyant" not in (folder / "plan.html").read_text()
    assert "--replicas 1" in refusal(run_plan(folder, "--replicas 2 --policy clairvoyant"))
