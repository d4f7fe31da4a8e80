"""A model whose replies are scripted. Only the choice of each token is: all else is real.

Its `main` is the `warmturn` command, and reads its rules from the file that the last argument
names. The first rule whose pattern is found in the prompt gives the reply.
"""

import json
import re
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from transformers import AutoTokenizer

from tests.support import models
from tests.support.server import serving
from warmturn import cli
from warmturn.engine.choice import Choice
from warmturn.server import output_stream

PLAIN_MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
PLAIN_MARKERS += ["<tool_response>", "</tool_response>"]
SPECIAL_MARKERS = ["<start_of_turn>", "<end_of_turn>", "<|start_header_id|>", "<|end_header_id|>"]
SPECIAL_MARKERS += ["<|eot_id|>", "<|start_of_role|>", "<|end_of_role|>", "<|end_of_text|>"]
SPECIAL_MARKERS += ["<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|tool_call>", '<|"|>']
SPECIAL_MARKERS += ["<tool_call|>", "<|tool_response>", "<tool_response|>", "<|python_tag|>"]


def save_talker(folder, special_markers=SPECIAL_MARKERS):
    tokenizer = AutoTokenizer.from_pretrained(models.SMOLLM2)
    tokenizer.add_tokens(PLAIN_MARKERS)
    tokenizer.add_tokens(special_markers, special_tokens=True)
    tokenizer.save_pretrained(folder)
    padded = len(tokenizer) + 5
    model = models.make_model("all_three", vocab_size=padded, max_position_embeddings=65_536)
    model.bfloat16().save_pretrained(folder)
    return folder


def script(choice, tokenizer, reply):
    """A reply in several pieces is tokenised piece by piece, as a model may have written it."""
    pieces = [reply] if isinstance(reply, str) else reply
    ids = [i for piece in pieces for i in tokenizer.encode(piece, False)]

    def sample(logits, allowed, ahead, best):
        index = choice._sampler.generated + len(ahead)
        return ids[index] if index < len(ids) else models.EOS

    choice._sampler.sample = sample


@contextmanager
def serving_scripted(folder, template, *options):
    """The server has `say(reply)` and `follow(rules)`."""
    with tempfile.NamedTemporaryFile() as file:
        options = ("--chat-template", template, "--device", "cpu", "--threads", "1", *options)
        with serving(folder, *options, file.name, module=__name__) as server:
            server.follow = lambda rules: Path(file.name).write_text(json.dumps(rules))
            server.say = lambda reply: server.follow({"": reply})
            server.follow({})
            yield server


def main():
    start, rules_path = Choice.__init__, Path(sys.argv.pop())

    def start_scripted(choice, accepted, index, tokenizer, syntax):
        start(choice, accepted, index, tokenizer, syntax)
        rules = json.loads(rules_path.read_text())
        prompt = tokenizer.decode(accepted.prompt.tolist())
        for pattern in rules:
            if re.search(pattern, prompt, re.DOTALL):
                return script(choice, tokenizer, rules[pattern])
        return None

    Choice.__init__, output_stream.TICK_S = start_scripted, 0.02
    cli.main()
