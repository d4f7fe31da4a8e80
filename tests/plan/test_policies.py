import re
from collections import OrderedDict
from pathlib import Path
from random import Random

import pytest

from tests.support.agents import BLOCK, FULL, RECURRENT, WINDOW, agents, entry, lost, replay
from tests.support.rig import tokens
from warmturn.cache.layout import Layout
from warmturn.cache.policies.adaptive import Adaptive
from warmturn.errors import SetupError
from warmturn.plan.clairvoyant import read_future
from warmturn.plan.replica import SimulatedReplica
from warmturn.plan.setup import Case, Setup
from warmturn.plan.simulator import Simulator
from warmturn.workload.trace import TraceEvent
from warmturn.workload.traces import read_trace

LAYOUTS = pytest.mark.parametrize("layout", [FULL, WINDOW, RECURRENT])


def forest(seed):
    rng, lines = Random(seed), [[]]
    for _ in range(400):
        base = rng.choice(lines[-40:])
        lines.append(base[: rng.randint(0, 30)] + rng.choices(range(3), k=rng.randint(1, 6)))
    return [tuple(line) for line in lines[1:]]


def hits_by_block(lines, size, is_clairvoyant):
    """The textbook policies, a block at a time."""
    held, hits = OrderedDict(), 0
    for index, line in enumerate(lines):
        prefixes = [line[:end] for end in range(1, len(line) + 1)]
        hits += sum(each in held for each in prefixes)
        for each in reversed(prefixes):
            later = (i for i in range(index + 1, len(lines)) if lines[i][: len(each)] == each)
            held[each] = next(later, len(lines)), len(each)
            held.move_to_end(each)
        while len(held) > size:
            del held[max(held, key=held.get) if is_clairvoyant else next(iter(held))]
    return hits


@pytest.mark.parametrize("policy", ["lru", "clairvoyant"])
@pytest.mark.parametrize(("seed", "size"), [(0, 15), (1, 60), (2, 150)])
def test_baselines_match_the_textbook(policy, seed, size):
    lines = forest(seed)
    run = replay([entry(at, line) for at, line in enumerate(lines)], FULL, policy, size)
    assert run.reused.total() == BLOCK * hits_by_block(lines, size, policy == "clairvoyant")


@LAYOUTS
@pytest.mark.parametrize("pauses_s", [(("tool", 5), ("stop", 150)), (("stop", 0.2), ("tool", 6))])
def test_adaptive_learns_who_returns_whatever_the_pattern(layout, pauses_s):
    entries = agents(span_s=500 * pauses_s[0][1], pauses_s=pauses_s)
    lru, adaptive, clairvoyant = (
        lost(replay(entries, layout, policy, 800, warmup=0.3))
        for policy in ("lru", "adaptive", "clairvoyant")
    )
    assert clairvoyant < adaptive < 0.9 * lru


@LAYOUTS
def test_changing_the_future_leaves_past_decisions_alone(layout):
    def decisions(entries, policy):
        setup = Setup(layout)
        future = read_future(entries, setup) if policy == "clairvoyant" else None
        replica = SimulatedReplica(
            setup, Case(policy, (800 * BLOCK, 1500 * BLOCK, 0)), entries, future
        )
        for each in entries[:600]:
            replica.start(job := replica.arrive(each, each.time_s))
            replica.finish(job, each.time_s)
            yield [
                sorted(
                    (n.start, n.ids, bool(h.checkpoint)) for n, h in tier.cache.state.nodes.items()
                )
                for tier in replica.tiers
            ]

    entries = agents()
    changed = entries[:600] + [each for each in agents(seed=1) if each.time_s > entries[600].time_s]
    assert list(decisions(entries, "adaptive")) == list(decisions(changed, "adaptive"))
    assert list(decisions(entries, "clairvoyant")) != list(decisions(changed, "clairvoyant"))


def test_eviction_does_not_scan_the_cache(monkeypatch):
    def weighings(lanes):
        counted, weigh = [], Adaptive._weigh
        with monkeypatch.context() as patch:
            patch.setattr(Adaptive, "_weigh", lambda *all: counted.append(weigh(*all)))
            entries = agents(lanes=lanes, span_s=400)
            replay(entries, RECURRENT, "adaptive", 50 * lanes)
        return len(counted) / len(entries)

    assert 1 < weighings(320) < 2 * weighings(32)


def test_shared_prompt_outlasts_the_conversations_that_fall_back_on_it():
    entries, system = [], list(range(100))
    for turn in range(20):
        for index in range(10):
            own = range(1000 * (index + 1), 1000 * (index + 1) + turn + 1)
            entries.append(entry(10 * turn + index, [*system, *own]))
    run = replay(entries, RECURRENT, "adaptive", 150, warmup=0.1)
    assert run.reused.total() >= run.requests * 100 * BLOCK


@pytest.mark.parametrize("tier", ["blocks", "host"])
def test_hints_decide_on_any_tier(tier):
    def kept(first_s, second_s):
        lines = [range(start, start + 50) for start in (0, 100, 200)]
        entries = [entry(at, line) for at, line in enumerate([*lines, lines[0]])]
        events = {
            entries[index + 1]: [TraceEvent("hint", entries[index], 0, return_in_s)]
            for index, return_in_s in enumerate((first_s, second_s))
        }
        sizes = {"blocks": 0} | {tier: 100}
        return replay(entries, FULL, "adaptive", events=events, **sizes).reused.total()

    assert kept(2, 5000) == 50 * BLOCK
    assert kept(5000, 2) == 0


@pytest.fixture
def example(tmp_path):
    page = (Path(__file__).parents[2] / "docs/guides/eviction.md").read_text()
    (tmp_path / "own.py").write_text(re.search("```python\n(.*?)```", page, re.DOTALL)[1])
    return f"{tmp_path}/own.py:ToolsFirst"


@LAYOUTS
def test_documented_policy_in_the_planner(example, layout):
    stops = ["tool", "stop", "stop", "tool"]
    lines = [range(start, start + 50) for start in (0, 100, 200, 0)]
    entries = [entry(at, lines[at], stop=stops[at]) for at in range(4)]
    assert replay(entries, layout, example, 125).reused.total() == 50 * BLOCK
    assert replay(entries, layout, "lru", 125).reused.total() < 50 * BLOCK


def test_documented_policy_in_the_server(example, make_rig):
    size_bytes = make_rig("all_three").pool.geometry.request_bytes(900)
    rig = make_rig("all_three", policy=example, device_cache=size_bytes, host_cache="1MiB")
    first = rig.run(tokens(300))
    assert rig.run(first.history + tokens(5)).cached == 307
    for seed in range(4):
        rig.now_s += 1
        last = rig.run(tokens(300, seed + 1))
    assert rig.run(last.history).report["reused"] == {"device": 307}


@pytest.mark.parametrize("answer", ["1 / 0", "None", "float('nan')"])
def test_faulty_policy_stops_a_plan_but_not_a_server(answer, tmp_path, make_rig, caplog):
    (tmp_path / "bad.py").write_text(
        "from warmturn.policy import Policy\n"
        f"class Bad(Policy):\n    def priority(self, candidate):\n        return {answer}\n"
    )
    name = f"{tmp_path}/bad.py:Bad"
    with pytest.raises(SetupError, match=r"bad.py:Bad failed in priority\(\)"):
        replay([entry(0, [1])], FULL, name, 10)
    rig = make_rig("llama", policy=name)
    assert rig.run(rig.run(tokens(50)).history).cached == 57
    assert caplog.text.count("failed in priority") == 1


@pytest.mark.parametrize(
    ("source", "cause"),
    [("def f(:", "SyntaxError"), ("class Own: pass", "not a subclass"), (None, "no file")],
)
def test_policy_that_cannot_be_loaded(source, cause, tmp_path):
    if source:
        (tmp_path / "own.py").write_text(source)
    with pytest.raises(SetupError, match=cause):
        replay([], FULL, f"{tmp_path}/own.py:Own", 10)


def test_branches_do_not_keep_a_dead_trunk_for_one_another():
    entries = []
    for index in range(60):  # each forks twice and ends, while one that is alive returns slowly
        trunk = list(range(1000 * index, 1000 * index + 100))
        entries += [entry(20 * index + step, [*trunk, -step], str(index)) for step in (1, 2, 3)]
        entries.append(entry(20 * index + 10, range(50 + index), "alive"))
    assert lost(replay(entries, FULL, "adaptive", 500, warmup=0.3)) == 0


@LAYOUTS
def test_branch_that_is_seconds_old_outlasts_idle_histories(layout):
    """Each conversation edits its past and never goes back, until the last one does."""
    entries = []
    for index in range(200):
        at, salt = 100 * index, str(index)
        entries.append(entry(at, range(100), salt))
        entries.append(entry(at + 2, [*range(50), *range(1000, 1050)], salt))
        entries.append(entry(at + 3, range(100), f"slow {index}"))
        entries.append(entry(at + 250 + 150 * (index % 3), range(101), f"slow {index}"))
    entries = [each for each in entries if each.time_s < at + 5]
    entries = [*sorted(entries, key=lambda each: each.time_s), entry(at + 5, range(101), salt)]
    run = replay(entries, layout, "adaptive", 500, warmup=1 - 0.5 / len(entries))
    assert (run.requests, run.reused.total()) == (1, 100 * BLOCK)


@pytest.mark.slow
@pytest.mark.parametrize(("layout", "size"), [(Layout(8), 800_000), (Layout(2, 2, 128), 500_000)])
def test_adaptive_is_close_to_lru_where_all_that_is_alive_just_fits(layout, size):
    simulator = Simulator(read_trace(None), Setup(layout))
    lru, adaptive = (simulator.run(Case(each, (size, 0, 0))) for each in ("lru", "adaptive"))
    assert adaptive.computed.total() < 1.02 * lru.computed.total()
