"""Recorded agent conversations, from an empty cache to their last reply."""

import json
from collections import defaultdict
from statistics import median

from benchmarks import agents, models, servers, talks
from benchmarks.same_gguf import cells
from benchmarks.same_gguf.engines import WARMTURN_CACHE, metric
from benchmarks.same_gguf.settings import IK, PEER_VARIABLES, WARMTURN, chosen

_SLOT_TOKENS = 6144


def run(arguments, file, results):
    """Plays the conversations against each server in turn, and records the turns per second."""
    name = f"Replay of {arguments.conversations} conversations of {arguments.turns} turns"
    cell = cells.Cell(name, 0, 0, 0)
    commands = {WARMTURN: _warmturn(arguments, file)} if WARMTURN in arguments.servers else {}
    for setting in _contenders(arguments, file, results):
        for slots in arguments.replay_slots:
            commands[f"{setting.name}, -np {slots}"] = _peer(arguments, file, setting, slots)
    first = None
    for number in range(arguments.replay_rounds):
        for label, command in commands.items():
            try:
                played = _play(arguments, label, command)
            except SystemExit as error:  # The other files can still be measured.
                results.fault(file, label, str(error))
                continue
            first = first or played
            # Each server renders and tokenises for itself, so prompts differ by a few tokens.
            is_alike = abs(played["prompt_tokens"] / first["prompt_tokens"] - 1) < 0.005
            if not is_alike or played["reply_tokens"] != played["turns"] * agents.REPLY_TOKENS:
                results.fault(file, label, f"it did other work in the replay: {played}")
            else:
                results.rate(file, label, cell, number, played["turns_per_s"], played=played)


def _contenders(arguments, file, results):
    """A replay is mostly prefill, so the settings that were the fastest at that play it."""
    settings = chosen(arguments)
    rates = defaultdict(list)
    for line in results.cells(file).get(cells.PREFILL.prefill.name, []):
        rates[line["server"]].append(line["rate"])
    if not all(rates[setting.name] for setting in settings):
        return settings
    settings.sort(key=lambda setting: median(rates[setting.name]), reverse=True)
    if file.model == models.HYBRID_MOE:  # The peers' checkpoints differ, so each has a player.
        return list({setting.engine: setting for setting in reversed(settings)}.values())
    return settings[: arguments.replay_peers]


def _warmturn(arguments, file):
    options = ["--threads", arguments.threads, "--chat-template", agents.template()]
    return servers.warmturn(file.path, *WARMTURN_CACHE, *options)


def _peer(arguments, file, setting, slots):
    """Slots share nothing. Through one slot, conversations take turns and share a system prompt."""
    command = [*setting.command(arguments, file), "-np", slots, "-c", slots * _SLOT_TOKENS]
    command += ["--jinja", "--chat-template-file", agents.template(), "--cache-ram", 8192]
    if slots < arguments.conversations:
        # A conversation that leaves its slot must always be saved, however much the next shares.
        command += ["--slot-prompt-similarity", 0]
        command += ["--cache-ram-similarity", 1] * (setting.engine == IK)
    if setting.engine == IK and file.model == models.HYBRID_MOE:
        # Its checkpoints are at the ends of batches, and one should be near the system prompt's.
        command += ["-b", 640, "-ub", 640]
    return command


def _play(arguments, label, command):
    options = [
        *("--concurrency", arguments.conversations, "--conversations", arguments.conversations),
        *("--turns", arguments.turns, "--max-tokens", agents.REPLY_TOKENS, "--pause-scale", 0),
        *("--extra-body", json.dumps({"ignore_eos": True}), "--timeout", 3600),
    ]
    log = arguments.work / "replay.log"
    launch = () if label == WARMTURN else (PEER_VARIABLES, arguments.work)
    with servers.started(command, log, *launch) as server:
        played = talks.play(arguments.recorded, server.url, *options)
        if label != WARMTURN:
            played["prefill_tokens"] = round(metric(server, "prompt_tokens_total"))
    return played
