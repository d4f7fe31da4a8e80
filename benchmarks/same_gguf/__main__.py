"""warmturn and its peers on the same GGUF files. docs/benchmarks.md has the method."""

import argparse
import signal
import sys
from pathlib import Path

import psutil

from benchmarks import models, servers
from benchmarks.divergence import Baseline
from benchmarks.same_gguf import engines, files, replay, report
from benchmarks.same_gguf.contest import Contest
from benchmarks.same_gguf.results import Results
from benchmarks.same_gguf.settings import IK, SETTINGS, WARMTURN
from warmturn.cache.keys import KEY_TOKENS
from warmturn.engine.machine import usable_cores

CELLS = ("prefill", "decode", "depth", "shared", "replay")
SMALL_CACHE = "256MiB"


def fill(arguments, file, results):
    """Computes the histories that the work folder lacks. It needs no quiet machine."""
    ours = [engines.Warmturn(arguments, file)] * (WARMTURN in arguments.servers)
    for engine in ours + engines.peers(arguments, file):
        try:
            for depth in file.depths(arguments):
                if not engine.has(depth):
                    print(f"{file.path.stem}, {engine.name}: filling {depth:,}", file=sys.stderr)
                    engine.fill(depth)
        finally:
            engine.stop()


def speed(arguments, file, results):
    """Times the chosen cells."""
    Contest(arguments, file, results).run()
    if "replay" in arguments.cells:
        replay.run(arguments, file, results)


def divergence(arguments, file, results):
    """Each server's KL divergence from llama.cpp's run of the bfloat16 file."""
    if file.model == models.HYBRID_MOE:
        return
    whole = models.quantised_gguf(arguments.llama_cpp, file.model, arguments.work, "bf16")
    threads = ("-t", arguments.threads, "-tb", arguments.threads)
    baseline = Baseline(arguments.llama_cpp, whole, arguments.chunks, *threads)
    for name in arguments.servers:
        if name == WARMTURN:
            kl = baseline.of_warmturn(file.path, threads=arguments.threads, device_cache="1GiB")
        else:
            setting = SETTINGS[name]
            tree = setting.tree(arguments)
            kl = baseline.of_peer(tree, file.path, *threads, *setting.options, name=name)
        results.add("divergence", file, server=name, chunks=arguments.chunks, kl=kl)


def memory(arguments, file, results):
    """How much more resident memory the loaded model takes than the same server on a tiny one."""

    def resident_bytes(model):
        command = servers.warmturn(model, "--device-cache", SMALL_CACHE)
        with servers.started(command, arguments.work / "warmturn.log") as server:
            return psutil.Process(server.pid).memory_info().rss

    empty_bytes = resident_bytes(models.prepare("bench-tiny", arguments.work))
    results.add("memory", file, used_bytes=resident_bytes(file.path) - empty_bytes)


PARTS = {part.__name__: part for part in (fill, speed, divergence, memory)}


def parse():
    """The command line's arguments, with absolute paths, since the peers run in the work folder."""

    def path(text):
        return Path(text).resolve()

    def count(text):
        if int(text) < 1:
            raise argparse.ArgumentTypeError("it must be at least 1")
        return int(text)

    def pages(text):
        if count(text) % KEY_TOKENS:
            raise argparse.ArgumentTypeError(f"it must be a multiple of {KEY_TOKENS}")
        return int(text)

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    everyone = [WARMTURN, *SETTINGS]
    add("--llama-cpp", type=path, required=True, help="its source tree, built")
    add("--ik-llama-cpp", type=path, help="its source tree, built")
    add("--recorded", type=path, help="the file of conversations to replay")
    add("--work", type=path, default="build/benchmarks", help="for files, histories and logs")
    add("--results", type=path, help="by default, same-gguf.jsonl in the work folder")
    add("--parts", nargs="*", choices=PARTS, default=list(PARTS), help="none only prints results")
    add("--models", nargs="+", choices=[*models.TRAINED, models.HYBRID_MOE], default=files.MODELS)
    add("--kinds", nargs="+", default=files.KINDS, help="as llama-quantize names them")
    add("--servers", nargs="+", choices=everyone, default=everyone, help="and peers' settings")
    add("--threads", type=count, default=usable_cores(), help="for every server")
    add("--cells", nargs="+", choices=CELLS, default=CELLS, help="those to time")
    add("--depths", nargs="+", type=pages, default=[4096, 16384], help="of history, in tokens")
    add("--shared-prefix", type=pages, default=2048, help="its length in tokens")
    add("--repeat-history", type=pages, help="compute only this many of a history's tokens")
    add("--rounds", type=count, default=3, help="of timing")
    add("--keep-within", type=float, default=0.85, help="of the best peer's rate, or drop out")
    add("--conversations", type=count, default=4, help="to replay at once")
    add("--turns", type=count, default=3, help="of each conversation")
    add("--replay-rounds", type=count, default=1, help="each of which starts the servers again")
    add("--replay-peers", type=count, default=1, help="the settings fastest at prefill that play")
    add("--replay-slots", nargs="+", type=count, default=[1], help="the peers' numbers to try")
    add("--chunks", type=count, default=4, help="of 512 tokens, for divergence")
    arguments = parser.parse_args()
    settings = [SETTINGS[name] for name in arguments.servers if name != WARMTURN]
    for setting in settings if arguments.parts else []:
        tree = setting.tree(arguments)
        if not (tree and (tree / "build/bin/llama-server").exists()):
            option = "--ik-llama-cpp" if setting.engine == IK else "--llama-cpp"
            parser.error(f"give {option} a built tree, or leave {setting.name} out of --servers")
    is_replayed = "speed" in arguments.parts and "replay" in arguments.cells
    if is_replayed and not (arguments.recorded and arguments.recorded.exists()):
        parser.error("give --recorded a file of conversations, or leave replay out of --cells")
    return arguments


def main():
    """Exits with 1 if a measurement could not be made."""
    arguments = parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the servers are stopped.
    arguments.work.mkdir(parents=True, exist_ok=True)
    results = Results(arguments.results or arguments.work / "same-gguf.jsonl")
    chosen = list(files.chosen(arguments))
    for part in arguments.parts:
        for file in chosen:
            PARTS[part](arguments, file, results)
    report.show(chosen, results)
    sys.exit("\n".join(results.faults) or None)


if __name__ == "__main__":
    main()
