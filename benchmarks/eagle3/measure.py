"""What a trained head gains on held-out prompts, and what it costs to move its state."""

import argparse
import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from benchmarks import models, speculation, tiers
from benchmarks.eagle3 import held_out

PROMPTS = [prompt for prompts in held_out.PROMPTS.values() for prompt in prompts]
REPLY_TOKENS, HISTORY_TOKENS = 96, 2000
SPEED_ROUNDS, LOAD_ROUNDS = 3, 15
# A step that is full of other requests' prefill has no room for drafts, and changes the counts.
ROOMY_STEPS = "--max-num-batched-tokens", "4096"


def drafting(head, tokens=None):
    """The server's options for drafts of exactly that length, or else for its defaults."""
    fixed = {"num_speculative_tokens": tokens, "adaptive": False} if tokens else {}
    return "--speculative-config", json.dumps({"model": str(head)} | fixed)


def acceptance(work, head):
    with tiers.serving(work) as client:
        plain = {heat: _texts(_first_turns(client, heat)) for heat in (0, 0.8)}
    kinds = [kind for kind, prompts in held_out.PROMPTS.items() for _ in prompts]
    _header("Draft", "Temperature", "Tokens for each step", "Accepted", *held_out.PROMPTS)
    for tokens, temperatures in ((1, (0, 0.8)), (2, (0,)), (3, (0,))):
        with tiers.serving(work, *ROOMY_STEPS, *drafting(head, tokens)) as client:
            for temperature in temperatures:
                replies = _first_turns(client, temperature)
                if _texts(replies) != plain[temperature]:
                    sys.exit("the replies differ")
                decoded = sum(reply["usage"]["completion_tokens"] - 1 for reply in replies)
                steps = decoded - _total(replies, "speculation", "accepted")
                shares = (
                    _accepted([r for r, of in zip(replies, kinds, strict=True) if of == kind])
                    for kind in held_out.PROMPTS
                )
                _row(tokens, temperature, f"{decoded / steps:.2f}", _accepted(replies), *shares)


def speed(work, head):
    prompts = [prompts[0] for prompts in held_out.PROMPTS.values()]
    _header("Temperature", "Plain", "Drafting", "Ratio (range)", "From drafts", "Accepted")
    with speculation.pair(models.prepare("smollm2", work), work, *drafting(head)) as both:
        for temperature in (0, 0.8):
            _row(temperature, speculation.compare(both, SPEED_ROUNDS, temperature, prompts))


def restart(work, head):
    with tempfile.TemporaryDirectory(dir=work) as folder:
        options = "--disk-dir", folder, *ROOMY_STEPS, *drafting(head, 1)
        with tiers.serving(work, *options) as client:
            firsts = _first_turns(client, 0, "warm")
            turns = {"Warm": _second_turns(client, firsts, "warm")}
            turns["Cold"] = _second_turns(client, firsts, "cold")
            _first_turns(client, 0, "stored")
            tiers.settle(client)
        with tiers.serving(work, *options) as client:
            turns["After a restart"] = _second_turns(client, firsts, "stored")
    prefills = "Model's prefill", "Head's prefill"
    _header("Second turn", "Accepted", *prefills, "Model's bytes loaded", "Head's bytes loaded")
    for name, replies in turns.items():
        prefill = (
            _total(replies, "computed"),
            _total(replies, "speculation", "draft_prefill_tokens"),
        )
        moved = (_total(replies, "moved_bytes", state) for state in ("full", "draft"))
        _row(name, _accepted(replies), *(f"{count:,}" for count in (*prefill, *moved)))
    if not _total(turns["After a restart"], "reused", "disk"):
        sys.exit("nothing came from the disk")
    for cold, *others in zip(turns.pop("Cold"), *turns.values(), strict=True):
        if any(_outcome(other) != _outcome(cold) for other in others):
            sys.exit("a reply or its count of accepted guesses differs from the cold run's")


def load(work, head):
    """A long history comes back from the disk tier, whose files are in the page cache."""
    prompt = tiers.tokens(HISTORY_TOKENS)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=work)))
        clients = {
            name: stack.enter_context(tiers.serving(work, "--disk-dir", folder / name, *options))
            for name, options in (("Plain", ()), ("Drafting", drafting(head)))
        }
        cold_s = {name: tiers.turn(client, prompt, 2)[0] for name, client in clients.items()}
        rounds = [
            {name: _reload(client, prompt) for name, client in clients.items()}
            for _ in range(LOAD_ROUNDS)
        ]
    times = "Cold (ms)", "Load (ms)", "Request (ms)"
    _header("Server", "Model's bytes loaded", "Head's bytes loaded", *times)
    for name in clients:
        columns = zip(*(each[name] for each in rounds), strict=True)
        full, draft, load_ms, took_ms = map(median, columns)
        cells = f"{cold_s[name] * 1000:,.0f}", f"{load_ms:.1f}", f"{took_ms:.1f}"
        _row(name, f"{full:,}", f"{draft:,}", *cells)


def _reload(client, prompt):
    tiers.settle(client)
    client.post("/reset_prefix_cache").raise_for_status()
    took_s, reply = tiers.turn(client, prompt, 2)
    report = reply["cache_report"]
    if report["reused"].get("disk", 0) < 0.99 * len(prompt):
        sys.exit(f"it did not resume from the disk: {report}")
    moved = report["moved_bytes"]
    return moved["full"], moved.get("draft", 0), report["load_ms"], took_s * 1000


def _first_turns(client, temperature, salt="first"):
    return _chat(client, [[_user(prompt)] for prompt in PROMPTS], temperature, salt)


def _second_turns(client, firsts, salt):
    follow_ups = held_out.SECOND_TURNS * len(held_out.PROMPTS)
    chats = [
        [_user(prompt), {"role": "assistant", "content": text}, _user(follow_up)]
        for prompt, text, follow_up in zip(PROMPTS, _texts(firsts), follow_ups, strict=True)
    ]
    return _chat(client, chats, 0, salt)


def _chat(client, chats, temperature, salt):
    """Sends them all at once. Each has its own salt, so that none reuses another's prefix."""

    def reply(messages, seed):
        body = {"messages": messages, "temperature": temperature, "seed": seed}
        body |= {"max_tokens": REPLY_TOKENS, "cache_salt": f"{salt}-{seed}"}
        return client.post("/v1/chat/completions", json=body).raise_for_status().json()

    with ThreadPoolExecutor(len(chats)) as threads:
        return list(threads.map(reply, chats, range(len(chats))))


def _user(content):
    return {"role": "user", "content": content}


def _texts(replies):
    return [reply["choices"][0]["message"]["content"] for reply in replies]


def _total(replies, field, key=None):
    """The sum of one count in a field of the cache reports, or of all its counts."""
    counts = [reply["cache_report"].get(field, {}) for reply in replies]
    return sum(each.get(key, 0) if key else sum(each.values()) for each in counts)


def _accepted(replies):
    accepted, drafted = (_total(replies, "speculation", key) for key in ("accepted", "drafted"))
    return f"{accepted / drafted:.1%} of {drafted:,}"


def _outcome(reply):
    return _texts([reply]), [_total([reply], "speculation", k) for k in ("accepted", "drafted")]


def _header(*names):
    print()
    _row(*names)
    print("|---" * len(names) + "|")


def _row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parts = {part.__name__: part for part in (acceptance, speed, restart, load)}
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("--head", type=Path, help="the trained head; WORK/eagle3 by default")
    arguments = parser.parse_args()
    head = arguments.head or arguments.work / "eagle3"
    if not head.is_dir():
        parser.error(f"{head} is no folder; python -m benchmarks.eagle3.train makes a head")
    arguments.work.mkdir(parents=True, exist_ok=True)
    for name in arguments.parts:
        parts[name](arguments.work, head)


if __name__ == "__main__":
    main()
