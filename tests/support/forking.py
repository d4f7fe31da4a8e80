"""Starts a server by forking a process that has already imported torch and transformers.

Those imports take several seconds, and the rest of a tiny model's start takes a fraction of one.
"""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from importlib import import_module
from pathlib import Path

from warmturn.ranks.rank import Rank
from warmturn.ranks.worker import Worker

_FORK_SERVER = multiprocessing.get_context("forkserver")
_FORK_SERVER.set_forkserver_preload(["tests.support.preloaded"])


def _run(module, arguments, log, folder, environment):
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = [module, *arguments]
    import_module(module).main()


class Forked:
    """A process that runs a module's `main`, with the methods of `subprocess.Popen`."""

    def __init__(self, module, arguments, log):
        where = (Path.cwd(), dict(os.environ))
        self._process = _FORK_SERVER.Process(target=_run, args=(module, arguments, log, *where))
        self._process.start()
        self.pid = self._process.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.wait()

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self._process.name, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _run_rank(number, channels, planted):
    def hang(*_):
        threading.Event().wait()

    def fail(*_):
        raise MemoryError

    if planted:
        method, fault = planted
        setattr(Rank, method, {"hang": hang, "raise": fail}[fault])
    Worker(number, channels).run()


class ForkedRank(Forked):
    """Stands in for `ranks.processes.start_process`, whose new interpreter takes seconds.

    `planted` names a method of `Rank`, and whether it is to "hang" or to "raise".
    """

    def __init__(self, number, channels, planted=None):
        self._process = _FORK_SERVER.Process(target=_run_rank, args=(number, channels, planted))
        self._process.start()
        self.pid = self._process.pid
