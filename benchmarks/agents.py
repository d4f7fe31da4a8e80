"""Recorded agent conversations, beside llama-server and vLLM. docs/benchmarks.md has the method."""

import argparse
import importlib.metadata
import json
import sys
from pathlib import Path

from benchmarks import models, servers, talks, vllm_server
from warmturn.engine.machine import usable_cores

AT_ONCE, REPLY_TOKENS, MIB = 16, 16, 1 << 20
SERVERS = ("warmturn", "llama-server", "vllm")
VLLM_OPTIONS = {
    # Its CPU kernel for the delta rule takes only bfloat16. A block must hold one layer's state.
    "bench-delta": ("--dtype", "bfloat16", "--block-size", 320, "--prefix-match-unit", 1),
    # Without bfloat16 instructions, float32 is far faster. 32 is the smallest block on a CPU.
    "bench-window": ("--dtype", "float32", "--block-size", 32),
}
COLUMNS = {
    "Cross-turn hit rate": "{cross_turn_hit_rate:.1%}",
    "Prefill tokens": "{prefill_tokens:,}",
    "Over the ideal": "{prefill_over_ideal:.3f}",
    "In idle time": "{idle_prefill_tokens:,}",
    "First token p50, p90, p99 (s)": "{ttft_s[p50]:.2f}, {ttft_s[p90]:.2f}, {ttft_s[p99]:.2f}",
    "p90 over warmturn's": "{p90_ratio:.2f}",
    "p90 after the first turn (s)": "{later_ttft_s[p90]:.2f}",
    "Turns per second": "{turns_per_s:.2f}",
}


def template():
    """Qwen2.5's: it renders tool calls, and it never rewrites the history."""
    return importlib.metadata.distribution("trl").locate_file("trl/chat_templates/qwen2_5.jinja")


def warmturn(folder, arguments):
    options = ["--kernels", "native", "--threads", arguments.threads, "--chat-template", template()]
    options += ["--device-cache", arguments.cache_mib * MIB, "--max-model-len", arguments.context]
    yield "warmturn", servers.warmturn(folder, *options), {}


def llama_server(folder, arguments):
    """Slots share no state, so neither many nor few is best at everything."""
    tree, threads = arguments.llama_cpp, arguments.threads
    layout = models.layout(folder)
    token_bytes = layout.full_bytes_per_token + layout.window_bytes_per_token
    slot_bytes = arguments.context * token_bytes + layout.recurrent_bytes
    gguf = models.gguf(tree, folder.name, folder, arguments.work, "f16")
    # Matching by similarity takes other conversations' slots when there are too few to go round.
    for slots, options in ((AT_ONCE, ()), (4, ("--slot-prompt-similarity", 0))):
        spare_mib = max(arguments.cache_mib - slots * slot_bytes // MIB, 0)
        command = [
            *(tree / "build/bin/llama-server", "-m", gguf, "--chat-template-file", template()),
            *("-t", threads, "-tb", threads, "-fa", "on", "--batch-size", 512, "--swa-full"),
            *("-np", slots, "-c", slots * arguments.context, "--cache-ram", spare_mib, *options),
        ]
        yield f"llama-server, {slots} slots", command, {}


def vllm(folder, arguments):
    options = [
        *("--chat-template", template(), "--prefix-cache-retention-interval", "None"),
        *("--kv-cache-memory-bytes", arguments.cache_mib * MIB),
        *("--max-model-len", arguments.context, *VLLM_OPTIONS[folder.name]),
    ]
    command = vllm_server.command(arguments.vllm, folder, *options)
    yield "vLLM", command, vllm_server.variables(arguments.threads)


def measure(server, arguments):
    options = [
        *("--concurrency", AT_ONCE, "--conversations", arguments.conversations),
        *("--turns", arguments.turns, "--max-tokens", REPLY_TOKENS),
        *("--extra-body", json.dumps({"ignore_eos": True})),
    ]
    return talks.play(arguments.file, server.url, *options)


def compare(folder, arguments):
    runs, makers = {}, dict(zip(SERVERS, (warmturn, llama_server, vllm), strict=True))
    for choice in arguments.servers:
        for label, command, variables in makers[choice](folder, arguments):
            print(f"{folder.name}: {label}", file=sys.stderr)
            stem = arguments.work / "-".join([folder.name, *label.replace(",", "").split()])
            with servers.started(command, Path(f"{stem}.log"), variables) as server:
                runs[label] = measure(server, arguments)
            Path(f"{stem}.json").write_text(json.dumps(runs[label], indent=2))
    return runs


def check_equal_work(runs):
    """Each server renders and tokenises for itself, so prompts differ by a few tokens."""
    prompts = [run["prompt_tokens"] for run in runs.values()]
    replies = [run["reply_tokens"] for run in runs.values()]
    if max(prompts) > 1.005 * min(prompts) or len(set(replies)) > 1:
        sys.exit(f"the servers did unequal work: prompts {prompts}, replies {replies}")


def show(name, runs):
    p90 = {label: run["ttft_s"]["p90"] for label, run in runs.items()}
    ours = p90.pop("warmturn", None)
    first = next(iter(runs.values()))
    print(f"\n**{name}** (random weights): {first['turns']} turns, ", end="")
    print(f"{first['prompt_tokens']:,} prompt tokens, ideal {first['ideal_prefill_tokens']:,}\n")
    print("| Server |", " | ".join(COLUMNS), "|\n" + "|---" * (1 + len(COLUMNS)) + "|")
    for label, run in runs.items():
        figures = run | {"p90_ratio": ours and run["ttft_s"]["p90"] / ours}
        print(f"| {label} |", " | ".join(cell(form, figures) for form in COLUMNS.values()), "|")
    if ours and p90:
        print(
            f"\nPrefill is {runs['warmturn']['prefill_over_ideal']:.3f} times the ideal. "
            f"The best peer's p90 is {min(p90.values()) / ours:.2f} times warmturn's."
        )
    sys.stdout.flush()


def cell(form, figures):
    try:
        return form.format_map(figures)
    except TypeError:  # None: this server does not report it
        return ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="the recorded conversations")
    parser.add_argument("--llama-cpp", type=Path, help="its source tree, built")
    parser.add_argument("--vllm", type=Path, help="the Python of an environment that has it")
    parser.add_argument("--work", type=Path, default=Path("build/benchmarks"))
    parser.add_argument("--models", nargs="+", choices=VLLM_OPTIONS, default=list(VLLM_OPTIONS))
    parser.add_argument("--servers", nargs="+", choices=SERVERS, default=SERVERS)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--conversations", type=int, default=AT_ONCE)
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--context", type=int, default=6144, help="at least the longest turn")
    parser.add_argument("--cache-mib", type=int, default=2048)
    arguments = parser.parse_args()
    for server, path in (("llama-server", arguments.llama_cpp), ("vllm", arguments.vllm)):
        if server in arguments.servers and not (path and path.exists()):
            parser.error(f"say where {server} is, or leave it out of --servers")
    arguments.work.mkdir(parents=True, exist_ok=True)
    folders = [models.prepare(name, arguments.work) for name in arguments.models]
    if "vllm" in arguments.servers:
        servers.isolate()
    for folder in folders:
        runs = compare(folder, arguments)
        check_equal_work(runs)
        show(folder.name, runs)


if __name__ == "__main__":
    main()
