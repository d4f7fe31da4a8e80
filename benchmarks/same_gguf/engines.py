"""Each engine's server, behind the few steps that the cells need.

Prefilling a long history takes many minutes. So `fill` computes it once and leaves it on disk, and
`prepare` loads it before the clock starts. A peer's history serves for every file of its model,
since speed does not depend on the values in it.
"""

import os
import random
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx

from benchmarks import servers
from benchmarks.same_gguf import repeats
from benchmarks.same_gguf.settings import IK, PEER_VARIABLES, WARMTURN, chosen

AT_ONCE = 8
SPARE_TOKENS = 1024  # The room in a context beyond its history.
WARMTURN_CACHE = ("--device-cache", "2GiB")
_LOST_REPLY_S = 5
_TOKEN_IDS = range(1000, 40000)  # None of these is special in any of the models.


class OtherWorkError(Exception):
    """A server's own counts show that it did other work than it was asked for."""


def random_tokens(rng, count):
    """Token ids that every model has."""
    return rng.choices(_TOKEN_IDS, k=count)


def history(depth):
    """The same tokens in every run. A longer history begins with each shorter one."""
    return random_tokens(random.Random("history"), depth)


def _histories(arguments):
    """Repeated histories are kept apart from those that were computed in full."""
    return arguments.work / ("repeated-histories" if arguments.repeat_history else "histories")


def metric(server, name):
    """One of a peer's Prometheus metrics."""
    text = httpx.get(f"{server.url}/metrics", timeout=None).text
    return float(re.search(rf"^llamacpp:{name} (\S+)", text, re.MULTILINE)[1])


class Engine:
    """A server on one file, which starts when it is first needed."""

    def __init__(self, name, arguments, file, histories):
        self.name = name
        # An empty file there, named for a depth, says that its history is complete.
        self._saved = _histories(arguments) / histories
        self._arguments = arguments
        self._file = file
        self._stack = ExitStack()
        self._server = None

    def start(self):
        """Does nothing if the server is running."""
        if not self._server:
            # ik_llama.cpp closes connections without notice, so none is used twice.
            client = httpx.Client(timeout=None, limits=httpx.Limits(max_keepalive_connections=0))
            self._client = self._stack.enter_context(client)
            self._server = self._stack.enter_context(self._launch())
            self._warm_up()

    def stop(self):
        """Frees the server's memory."""
        self._stack.close()
        self._server = None

    def has(self, depth):
        """Whether `fill` has been run for that depth."""
        return not depth or (self._saved / str(depth)).exists()

    def fill(self, depth):
        """Saves a history. With `--repeat-history`, only its first tokens are computed."""
        computed = min(self._arguments.repeat_history or depth, depth)
        self._saved.mkdir(parents=True, exist_ok=True)
        if computed == depth:
            self._compute(depth)
        else:
            if not self.has(computed):
                self.fill(computed)
            self._repeat(computed, depth)
        (self._saved / str(depth)).touch()

    def prepare(self, depth):
        """Leaves only a history in the cache, and returns the tokens that prompts begin with.

        Those are one more than `depth`, because the hit is checked by computing a token on top.
        """
        self._empty()
        if not depth:
            return []
        self._restore(depth)
        prefix = history(depth + 1)
        self.ask([prefix], 1, computed=1)
        self.settle()
        return prefix

    def ask(self, prompts, tokens, computed):
        """Sends the prompts at once, and checks that the server computed that much of each."""
        replies = self._complete(prompts, tokens, is_new=computed == len(prompts[0]))
        asked = [(len(prompt), computed, tokens) for prompt in prompts]
        done = [(each.prompt_tokens, each.computed_tokens, each.reply_tokens) for each in replies]
        if done != asked:
            raise OtherWorkError(f"its prompt, computed and reply tokens were {done}, not {asked}")
        return replies

    def settle(self):
        """Waits for background work, which would slow the next server."""

    def _complete(self, prompts, tokens, is_new):
        def complete(slot):
            fields = self._fields(slot, is_new)
            return servers.complete(self._client, self._server, prompts[slot], tokens, **fields)[0]

        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(complete, range(len(prompts))))

    def _warm_up(self):
        """The first request of a size touches new memory, which later ones need not pay for."""
        self._empty()
        self.ask([random_tokens(random.Random(), 32)], 2, computed=32)

    def _post(self, path, **body):
        self._client.post(self._server.url + path, json=body).raise_for_status()

    @property
    def _log(self):
        return self._arguments.work / f"{self._file.path.stem}-{self.name}.log"


class Warmturn(Engine):
    """Its histories are in a disk tier, and hold for only one file."""

    def __init__(self, arguments, file):
        super().__init__(WARMTURN, arguments, file, f"{file.path.stem}-{WARMTURN}")
        self._is_filling = False

    def settle(self):
        while self._client.get(f"{self._server.url}/cache").json()["pending_stores"]:
            time.sleep(0.05)

    def _compute(self, depth):
        self._is_filling = True
        self.start()
        servers.complete(self._client, self._server, history(depth), 1)
        self.settle()

    def _repeat(self, computed, depth):
        self.stop()
        repeats.warmturn_records(self._saved / "warmturn-records", history(depth), computed)

    def _launch(self):
        disk = self._saved
        if not self._is_filling:  # What the timed requests store goes to a copy, made of links.
            disk = Path(self._stack.enter_context(TemporaryDirectory(dir=self._arguments.work)))
            if self._saved.exists():
                shutil.copytree(self._saved, disk, copy_function=os.link, dirs_exist_ok=True)
        # A history's values do not matter here, so one that older kernels computed will do.
        options = ["--disk-dir", disk, "--reuse-inexact", "--threads", self._arguments.threads]
        command = servers.warmturn(self._file.path, *WARMTURN_CACHE, *options)
        return servers.started(command, self._log)

    def _empty(self):
        self.settle()
        self._post("/reset_prefix_cache")

    def _restore(self, depth):
        """The next request loads it."""

    def _fields(self, slot, is_new):
        return {}


class Peer(Engine):
    """A llama-server of either kind, whose histories are saved slots."""

    def __init__(self, setting, arguments, file):
        super().__init__(setting.name, arguments, file, f"{file.model}-{setting.layout}")
        self._setting = setting
        self._saved.mkdir(parents=True, exist_ok=True)

    def _compute(self, depth):
        """Starts from the longest history that is saved."""
        self.start()
        self._empty()
        saved = (int(path.name) for path in self._saved.iterdir() if path.name.isdigit())
        if start := max((each for each in saved if each < depth), default=0):
            self._restore(start)
        self.ask([history(depth)], 1, computed=depth - start)
        self._slot_action("save", depth)

    def _repeat(self, computed, depth):
        write = repeats.ik_slot if self._setting.engine == IK else repeats.llama_slot
        write(self._saved / f"{computed}.slot", self._saved / f"{depth}.slot", history(depth))

    def _launch(self):
        command = [*self._setting.command(self._arguments, self._file), *self._slot_options()]
        # The cache in RAM and checkpoints cannot help here, and both cost time. A special token
        # must have text, or its arrival could not be timed.
        command += ["-np", self._slots, "--cache-ram", 0, "--ctx-checkpoints", 0, "--special"]
        return servers.started(command, self._log, PEER_VARIABLES, self._arguments.work)

    @property
    def _context(self):
        return self._file.depths(self._arguments)[-1] + SPARE_TOKENS

    def _restore(self, depth):
        self._slot_action("restore", depth)

    def _fields(self, slot, is_new):
        return {"id_slot": slot, "cache_prompt": not is_new}


class Llama(Peer):
    """llama.cpp, whose slots have one KV cache."""

    _slots = AT_ONCE

    def _slot_options(self):
        return ["-c", self._context, "--slot-save-path", self._saved, "--kv-unified"]

    def _empty(self):
        for slot in range(self._slots):
            self._post(f"/slots/{slot}?action=erase")

    def _slot_action(self, action, depth):
        self._post(f"/slots/0?action={action}", filename=f"{depth}.slot")

    def _complete(self, prompts, tokens, is_new):
        """Slots share KV only as the choices of one request. Sampling makes those differ."""
        if len(prompts) == 1:
            return super()._complete(prompts, tokens, is_new)
        fields = {"n": len(prompts), "temperature": 2, "min_p": 0}
        return servers.complete(self._client, self._server, prompts[0], tokens, **fields)


class Ik(Peer):
    """ik_llama.cpp with one slot.

    It loses the reply to an action on a slot if the action ends before its handler starts to wait.
    """

    _slots = 1

    def _slot_options(self):
        # Each lost reply keeps one of the threads.
        return ["-c", self._context, "--slot-save-path", self._saved, "--threads-http", 32]

    def _empty(self):
        """The next prompt or history replaces the last one."""

    def _slot_action(self, action, depth):
        url = f"{self._server.url}/slots/0?action={action}"
        with suppress(httpx.ReadTimeout):
            body = {"filename": f"{depth}.slot"}
            self._client.post(url, json=body, timeout=_LOST_REPLY_S).raise_for_status()
        self._client.get(f"{self._server.url}/health")  # It is queued behind the action.


class IkWithSystemPrompt(Ik):
    """ik_llama.cpp's slots share KV only for a system prompt, which it computes as it starts."""

    _slots = AT_ONCE

    def has(self, depth):
        """It needs no saved history."""
        return True

    def prepare(self, depth):
        """The server puts the system prompt before each prompt, and leaves it out of its counts."""
        held = round(metric(self._server, "kv_cache_usage_ratio") * self._context)
        if not depth <= held < depth + SPARE_TOKENS:
            raise OtherWorkError(f"its cache has {held} tokens for a shared prefix of {depth}")
        return []

    @property
    def _context(self):
        return AT_ONCE * (self._arguments.shared_prefix + 256)

    def _slot_options(self):
        path = self._saved / "system-prompt.txt"
        path.write_text(" the" * self._arguments.shared_prefix)  # Each word is one token.
        return ["-c", self._context, "--system-prompt-file", path]


def peers(arguments, file):
    """A server for each chosen setting."""
    return [
        (Ik if each.engine == IK else Llama)(each, arguments, file) for each in chosen(arguments)
    ]


def sharing_peers(arguments, file):
    """The same for a shared prefix.

    ik_llama.cpp has only its first setting, since each must compute the prefix again. Repacked
    weights are its faster ones for a few rows.
    """
    settings = chosen(arguments)
    iks = [IkWithSystemPrompt(each, arguments, file) for each in settings if each.engine == IK]
    return iks[:1] + [Llama(each, arguments, file) for each in settings if each.engine != IK]
