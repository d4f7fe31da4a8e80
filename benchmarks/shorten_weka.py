"""Shrinks WEKA traces until a small model on a CPU can replay them with aiperf."""

import argparse
import json
from pathlib import Path


def shorten(trace, requests, factor):
    """Keeps one block in every `factor`, so prompts still share prefixes and fork as they did."""
    kept = [each for each in trace["requests"] if each["type"] != "subagent"][:requests]
    for request in kept:
        request["hash_ids"] = request["hash_ids"][::factor]
        request["in"] = len(request["hash_ids"]) * trace["block_size"]
        request["out"] = max(request["out"] // factor, 1)
    sizes = {key: trace[key] // factor for key in ("tool_tokens", "system_tokens")}
    return trace | sizes | {"requests": kept, "totals": None}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="a folder with a JSON file for each conversation")
    parser.add_argument("target", type=Path)
    parser.add_argument("--conversations", type=int, default=8)
    parser.add_argument("--requests", type=int, default=12, help="in each")
    parser.add_argument("--factor", type=int, default=32)
    arguments = parser.parse_args()
    arguments.target.mkdir(parents=True, exist_ok=True)
    for path in sorted(arguments.source.glob("*.json"))[: arguments.conversations]:
        trace = shorten(json.loads(path.read_text()), arguments.requests, arguments.factor)
        (arguments.target / path.name).write_text(json.dumps(trace))


if __name__ == "__main__":
    main()
