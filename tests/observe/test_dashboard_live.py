"""The dashboard of real servers with a hybrid model, and of a router in front of one."""

import pytest

from tests.router.talking import SMALL, cached, chat, go_on, words
from tests.support import blending
from tests.support.browser import open_and_cancel_the_password_box
from tests.support.server import routing, serving, wait_for
from tests.support.stores import RedisStore
from tests.support.talk import system, user

STORY = [system(f"It is 9:00. {words(600, seed=1)}"), user("Hi")]


@pytest.fixture
def model(folder_of):
    return folder_of("all_three")


@pytest.fixture
def redis():
    store = RedisStore()
    store.start()
    yield store
    store.stop()


@pytest.mark.slow
def test_disk_across_a_restart_and_when_its_writes_fail(model, page, tmp_path):
    options = (*SMALL, "--disk-dir", tmp_path / "disk")
    with serving(model, *options) as server:
        chat(server, STORY)
    with serving(model, *options) as server:
        reused = cached(chat(server, go_on(STORY), {"x-request-id": "mine"}))
        page.browser.get(server.url)
        said = page.explain_last_turn(1)
        assert f"Reused {reused} tokens from disk. Loaded " in said
        assert "X-Request-Id: mine" in said
        assert f"{reused} tokens from disk" in page.text("#prompts")
        assert "Recurrent state 0 B" not in page.text("#tiers")
        assert not page.text("#tiers .alarm")

        chat(server, go_on([system(f"Changed. {words(600)}"), user("Hello")]))
        assert "Earlier turns not known" in page.explain_last_turn(2)
        assert "cannot tell whether it changed" in page.text("#causes")

        wait_for(lambda: not server.status()["tiers"]["disk"]["queued_bytes"])
        (tmp_path / "disk").rename(tmp_path / "gone")
        (tmp_path / "disk").touch()
        chat(server, [user(words(600))])
        page.wait("#tiers .alarm", "Failed writes")
        assert "[Errno" in page.text("#tiers .alarm")


@pytest.mark.slow
def test_remote_tier_and_strangers_through_a_router(model, page, redis):
    options = (*SMALL, "--remote-cache", redis.url)
    with serving(model, *options) as server:
        chat(server, STORY)
    with serving(model, *options) as server, routing("--replica", server.url) as router:
        reused = cached(chat(router, go_on(STORY), session_id="story"))
        for address in (server.url, router.url):
            page.browser.get(address)
            assert f"Reused {reused} tokens from remote. Loaded " in page.explain_last_turn(1)

        chat(router, go_on(go_on(STORY[1:])), session_id="story")
        assert "The system prompt was removed" in page.explain_last_turn(2)
        for prompt in ("You are a pirate.", "You are a doctor."):
            chat(router, [system(prompt), user("Hi")])
        page.wait("#more", "3 conversations")
        assert "System prompt changed" not in page.text("#causes")
        assert "grouped by a guess" in page.text("#rows")

        redis.stop()
        chat(router, [user(words(600))])
        page.wait("#replicas .alarm", "The remote tier is down")
        page.open(server.url)
        page.wait("#tiers .alarm", "The remote tier is down")


@pytest.mark.parametrize("front", ["serve", "route"])
def test_cancelled_password_box_leaves_a_page_that_says_what_to_do(model, page, front):
    key = ("--admin-key", "secret")
    with serving(model, *SMALL, *key) if front == "serve" else routing(*key) as server:
        assert open_and_cancel_the_password_box(page.browser, server.url)
        page.wait("#locked", "The password is the server's --admin-key")
        page.browser.get(server.url.replace("//", "//me:secret@"))
        page.wait("#state", "Live")


@pytest.mark.slow
def test_a_blended_turn(folder_of, page):
    with serving(folder_of("llama"), *SMALL) as server:
        for order in [0, 1], [1, 0]:
            chat(server, blending.chat(order), cache_blend=0, session_id="a")
        page.browser.get(server.url)
        said = page.explain_last_turn(2)
        assert "122 tokens by CacheBlend" in said
        assert "Not exact" in said
