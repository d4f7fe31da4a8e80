"""Prints the latest measurements as Markdown tables."""

from collections import defaultdict
from statistics import median

from benchmarks import machine
from benchmarks.same_gguf.ceilings import Ceilings
from benchmarks.same_gguf.cells import Cell
from benchmarks.same_gguf.settings import IK, LLAMA, SETTINGS, WARMTURN

_LEGEND = """\
Rates are median tokens per second, or turns per second for a replay. A ratio is over the best
peer's setting in the same round. A setting that was clearly behind in the first round (*) ran no
more rounds and no deeper history. Only settings that led at prefill played the replay."""


def show(files, results):
    """Prints every table that has a measurement."""
    rates = [line for file in files for lines in results.cells(file).values() for line in lines]
    if measured := [line["limits"] for line in rates if "limits" in line]:
        lowest, highest = (machine.Limits(*map(f, zip(*measured, strict=True))) for f in (min, max))
        print(f"\nThe machine's limits ran from {lowest}, to {highest}.\n\n{_LEGEND}")
    for file in files:
        _speeds(file, results)
    _divergences(files, results)
    rows = [
        (file.model, file.kind, f"{line['used_bytes'] / 1e6:,.0f}", f"{size / 1e6:,.0f}")
        for file in files
        for size in [file.path.stat().st_size]
        for line in results.read("memory", file)[-1:]
    ]
    _table(["Model", "File", "warmturn's memory (MB)", "Size (MB)"], rows)


def _speeds(file, results):
    latest = results.cells(file).values()
    if not latest:
        return
    print(f"\n**{file.model}, {file.kind}**")
    columns = ["Cell", WARMTURN, IK, LLAMA, "Ratio (range)", "Peer's setting", "Share of limit"]
    _table(columns, [_speed_row(file, lines) for lines in latest])
    for lines in latest:
        if plays := {line["server"]: line["played"] for line in lines if "played" in line}:
            counts = "; ".join(
                f"{server} took {played['duration_s']:.0f} s and computed "
                f"{played['prefill_tokens']:,} of {played['prompt_tokens']:,} prompt tokens"
                for server, played in plays.items()
            )
            print(f"\nIn the replay, {counts}.")
    runs = {lines[0]["run"] for lines in latest}
    for line in results.read("fault", file):
        if line["run"] in runs:
            print(f"\nNot measured for {line['server']}: {line['reason']}.")


def _speed_row(file, lines):
    cell = Cell(*lines[0]["cell"])
    rounds = defaultdict(dict)
    for line in lines:
        rounds[line["server"]][line["round"]] = line["rate"]
    rates = {server: median(each.values()) for server, each in rounds.items()}
    most = max(map(len, rounds.values()))

    def best(*engines):
        """One that dropped out counts only if no other is left, since it had only one round."""
        own = [server for server in rates if _engine(server) in engines]
        return max(own, key=lambda server: (len(rounds[server]) > 1, rates[server]), default=None)

    def figure(server):
        if not server:
            return ""
        mark = "*" * (most > 1 and len(rounds[server]) == 1)
        return (
            f"{rates[server]:.3g}{mark}" if rates[server] < 100 else f"{rates[server]:,.0f}{mark}"
        )

    ours = rounds.get(WARMTURN, {})
    peer = best(IK, LLAMA)
    ratios = [
        ours[number] / rate for number, rate in rounds.get(peer, {}).items() if number in ours
    ]
    ratio = f"{median(ratios):.2f}" if ratios else ""
    if len(ratios) > 1:
        ratio += f" ({min(ratios):.2f} to {max(ratios):.2f})"
    share = _share_of_limit(file, cell, lines) if ours and cell.tokens else ""
    figures = [figure(best(engine)) for engine in (WARMTURN, IK, LLAMA)]
    return [cell.name, *figures, ratio, _described(peer) if peer else "", share]


def _share_of_limit(file, cell, lines):
    """warmturn's median share of the limit that was measured in the same round."""
    shares = []
    for line in lines:
        if line["server"] == WARMTURN:
            limit, name = Ceilings(file.path, machine.Limits(*line["limits"])).of(cell)
            shares.append(line["rate"] / limit)
    return f"{median(shares):.0%} of {name}"


def _engine(server):
    """A server's name is a setting's, which in a replay has more options after a comma."""
    return WARMTURN if server == WARMTURN else SETTINGS[server.partition(",")[0]].engine


def _described(server):
    name, _, more = server.partition(", ")
    options = " ".join([*SETTINGS[name].options, more]).strip()
    return SETTINGS[name].engine + (f" `{options}`" if options else "")


def _divergences(files, results):
    rows = []
    for file in files:
        lines = results.read("divergence", file)
        found = {
            each["server"]: each["kl"] for each in lines if each["chunks"] == lines[-1]["chunks"]
        }
        theirs = [found[name] for name in SETTINGS if name in found]
        ratio = f"{found[WARMTURN] / min(theirs):.2f}" if theirs and WARMTURN in found else ""
        figures = [f"{found[name]:.5f}" if name in found else "" for name in (WARMTURN, *SETTINGS)]
        if found:
            rows.append([file.model, file.kind, *figures, ratio])
    peers = map(_described, SETTINGS)
    _table(["Model", "File", "KL divergence: warmturn", *peers, "Over the lowest peer's"], rows)


def _table(columns, rows):
    if rows:
        print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
        for row in rows:
            print(f"| {' | '.join(row)} |")
