"""Made-up conversations that share nothing, and `warmturn bench` to play any."""

import json
import subprocess
import sys

COUNT, TURNS, FIRST_WORDS, LATER_WORDS = 8, 8, 600, 25
TOKENS = FIRST_WORDS + 30 + (TURNS - 1) * (LATER_WORDS + 15)  # in one at its end, roughly
_WORDS = ["add", "call", "case", "file", "find", "list", "read", "run"]


def write(path, rng, own_system=False):
    """Without a system prompt of its own, each may be given the same one by a chat template."""
    sizes = [FIRST_WORDS, *[5, LATER_WORDS] * (TURNS - 1)]
    with path.open("w") as file:
        for _ in range(COUNT):
            messages = [
                {"role": ["user", "assistant"][i % 2], "content": " ".join(rng.choice(_WORDS, n))}
                for i, n in enumerate(sizes)
            ]
            system = [{"role": "system", "content": rng.bytes(8).hex()}] if own_system else []
            print(json.dumps(system + messages), file=file)
    return path


def play(path, url, *options):
    command = [sys.executable, "-m", "warmturn", "bench", path, "--url", url, "--json", *options]
    done = subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(f"the run failed\n{done.stdout}")
    return json.loads(done.stdout)
