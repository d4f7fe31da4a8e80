"""What closing a pool of workers waits for."""

import threading
import time

from warmturn.offload import workers


def test_close_waits_for_a_task_that_is_under_way(monkeypatch):
    monkeypatch.setattr(workers, "_CLOSE_S", 120)
    pool, is_done = workers.Workers("test", 2), threading.Event()
    pool.submit(lambda: (time.sleep(0.2), is_done.set()))
    pool.close()
    assert is_done.is_set()


def test_close_gives_up_on_a_task_that_hangs(monkeypatch):
    monkeypatch.setattr(workers, "_CLOSE_S", 0.01)
    pool, release, is_done = workers.Workers("test", 2), threading.Event(), threading.Event()
    pool.submit(lambda: (release.wait(120), is_done.set()))
    pool.close()
    assert not is_done.is_set()
    release.set()
