"""warmturn and llama.cpp on the same GGUF files. docs/benchmarks.md has the method."""

import psutil

from benchmarks import models, quantised, servers
from benchmarks.speed import parser_beside_peer

KINDS = ("Q4_K_M", "Q8_0")
POOL_BYTES = 256 << 20


def divergence(arguments, name):
    whole = models.gguf(arguments.llama_cpp, name, _folder(arguments, name), arguments.work, "bf16")
    baseline = quantised.Baseline(arguments, whole, whole)
    for kind in arguments.kinds:
        path = _file(arguments, name, kind)
        mine, theirs = baseline.ours(path), baseline.theirs(path)
        print(f"| {name} | {kind} | {mine:.4f}, {theirs:.4f} | {mine / theirs:.2f} |", flush=True)


def speed(arguments, name):
    for kind in arguments.kinds:
        path = _file(arguments, name, kind)
        command = servers.warmturn(path, "--device-cache", POOL_BYTES)
        print(f"| {name} | {kind} | {quantised.speeds(arguments, command, path)} |", flush=True)


def memory(arguments, name):
    """How much more resident memory the loaded model takes than the same server on a tiny one."""

    def resident_bytes(model):
        command = servers.warmturn(model, "--device-cache", POOL_BYTES)
        with servers.started(command, arguments.work / "warmturn.log"):
            return max(each.memory_info().rss for each in psutil.Process().children())

    empty_bytes = resident_bytes(models.prepare("bench-tiny", arguments.work))
    for kind in arguments.kinds:
        path = _file(arguments, name, kind)
        used, size = resident_bytes(path) - empty_bytes, path.stat().st_size
        print(f"| {name} | {kind} | {used / 1e6:,.0f}, {size / 1e6:,.0f} | {used / size:.2f} |")


def _folder(arguments, name):
    return models.prepare(name, arguments.work)


def _file(arguments, name, kind):
    folder = _folder(arguments, name)
    return quantised.peer_file(arguments.llama_cpp, name, folder, arguments.work, kind)


def main():
    parts = {each.__name__: each for each in (divergence, speed, memory)}
    parser = quantised.with_sizes(parser_beside_peer(__doc__), chunks=2, rounds=2)
    parser.add_argument("--models", nargs="+", default=["smollm2-1.7b", "smollm3-3b"])
    parser.add_argument("--kinds", nargs="+", default=KINDS, help="as llama-quantize names them")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    for part in arguments.parts:
        print(f"\n{part}: each pair is warmturn's figure, and then llama.cpp's or the file's")
        for name in arguments.models:
            parts[part](arguments, name)


if __name__ == "__main__":
    main()
