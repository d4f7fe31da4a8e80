"""A plan small enough to work out by hand."""

import json
import os
import subprocess

from tests.support.server import COMMAND
from tests.support.traces import conversation, lines, request

KIB = 1024


def write_model(folder, model_type="llama", layers=1, **fields):
    """Each layer keeps 1 KiB a token, and so 64 KiB for a block of the trace."""
    sizes = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 256}
    config = {"model_type": model_type, "num_hidden_layers": layers, "hidden_size": 256, **sizes}
    (folder / "config.json").write_text(json.dumps(config | fields))


def write_inputs(folder):
    """Two conversations take turns, 10 s apart. Each sends its 4 blocks and 5 tokens twice."""
    write_model(folder)
    first = conversation(request(0, 4), request(20, 4))
    second = conversation(request(10, 4), request(30, 4), id="b")
    (folder / "trace.jsonl").write_bytes(lines(first, second))


def run_plan(folder, options, trace="trace.jsonl", command=COMMAND, **variables):
    arguments = [
        *command,
        "plan",
        *filter(None, [trace]),
        "--model",
        "config.json",
        *options.split(),
    ]
    env = os.environ | variables
    return subprocess.run(arguments, cwd=folder, env=env, capture_output=True, text=True)


def output_of(folder, options, **others):
    done = run_plan(folder, options, **others)
    complaints = [line for line in done.stderr.splitlines() if ", after " not in line]
    assert (done.returncode, complaints) == (0, [])
    return done.stdout
