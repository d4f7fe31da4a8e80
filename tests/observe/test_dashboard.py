import pytest
from selenium.common.exceptions import JavascriptException
from selenium.webdriver import Keys

from tests.observe.site import timestamped, turn
from tests.support.browser import emulate

HOSTILE = "<img src=x onerror=\"document.title='broken'\"></p><script>1</script>&amp;"


def test_it_starts_empty_and_follows_the_server(site, page):
    page.open()
    assert "No request has ended yet" in page.text("#more")
    assert "NaN" not in page.text("main")
    assert page.text("#tiers").startswith(
        "device 60.0 MiB of 100.0 MiB Full-attention KV 30.0 MiB Sliding-window KV 10.0 MiB "
        "Recurrent state 20.0 MiB"
    )
    shares = page.each("#tiers .stack > *", "node.offsetWidth / node.parentNode.offsetWidth")
    assert shares == pytest.approx([0.3, 0.1, 0.2], abs=0.01)

    site.status["counters"] |= {"audits": 8, "audit_mismatches": 2}
    site.record(turn(0, {"new": 500}), turn(286, {"evicted": 100, "new": 614}))
    site.record(timestamped(986, conversation=2, name="clock"))
    page.wait("#span", "last 3 turns")
    page.wait("#work .alarm", "Audit mismatches 2")
    assert page.text("#rates") == (
        "Hit rate 12% Reused tokens, out of all prompt tokens. Cross-turn hit rate 75% "
        "Reused tokens, out of those that an infinite cache would have reused."
    )
    assert page.each("#causes b") == ["System prompt changed", "Evicted"]
    assert "Message 0 (system) changed at token 14" in page.text("#causes")
    assert page.each(".name") == ["clock", "Conversation 1"]
    drawn = (
        "[node.className, node.getBoundingClientRect().height / node.closest('.bars').offsetHeight]"
    )
    kinds, heights = zip(*page.each(".row:last-child .bar > *", drawn), strict=True)
    assert kinds == ("needed", "reused", "needed", "missed")
    assert heights == pytest.approx([0.5, 0.286, 0.614, 0.1], abs=0.04)
    updated = page.text("main")
    page.open()
    assert page.text("main") == updated
    fetched = page.browser.execute_script("return performance.getEntriesByType('resource')")
    assert {entry["name"].partition("?")[0] for entry in fetched} == {f"{site.url}/dashboard/data"}


def test_bar_opens_its_request_and_client_text_stays_text(site, page):
    site.monitor.model_name = HOSTILE
    site.record(timestamped(excerpts=(HOSTILE, HOSTILE), name=HOSTILE, request_id=f"?{HOSTILE}"))
    page.open()
    page.find(".bar").click()
    page.wait("dialog[open]", "9,826 tokens in")
    assert "Move what changes" in page.text("dialog")
    assert page.each("#model, .row .name") == [HOSTILE, HOSTILE]
    assert page.text("#causes").count(HOSTILE) == 2
    assert page.text("dialog").count(HOSTILE) == 4
    assert page.each("img, script", "node.tagName") == ["SCRIPT"]
    assert page.browser.title == f"warmturn: {HOSTILE}"
    with pytest.raises(JavascriptException, match="TrustedHTML"):
        page.each("#rows", "node.innerHTML = '<b>a slip</b>'")
    page.browser.get_log("browser")


def test_rows_hold_still_under_the_pointer(site, page):
    site.record(turn(conversation=1), turn(conversation=2))
    page.open()
    untouched = page.find(".name")
    untouched.click()
    site.record(turn(conversation=1))
    page.wait("#span", "last 3 turns")
    assert page.each(".name") == ["Conversation 2", "Conversation 1"]
    assert untouched.text == "Conversation 2"  # the same element, not a redrawn one
    page.find("h1").click()
    page.wait(".row:first-child", "Conversation 1")


@pytest.mark.parametrize("salt", [" ", " sél 中%41 "])
def test_key_in_the_address_and_salt_in_the_box(site, page, salt):
    site.key = "secret"
    site.record(turn(name="private", salt=salt))
    page.open(site.url.replace("//", "//me:secret@"))
    assert page.each(".name") == ["Conversation 1"]
    assert "private to its cache salt" in page.text(".row")
    page.find("#salt").send_keys(salt)
    page.wait(".name", "private")
    assert page.text("#state") == "Live"


def test_it_says_when_the_server_fails_or_is_gone_and_recovers(site, page):
    site.record(turn(name="kept"))
    page.open()
    site.fault = "the engine has stopped"
    page.wait("#problem", "answered 503: the engine has stopped")
    assert page.text("#state") == "Error"
    site.stop()
    page.wait("#problem", "does not answer")
    assert (page.text("#state"), page.text(".name")) == ("Offline", "kept")
    site.fault = None
    site.start()
    page.wait("#state", "Live")
    assert not page.find("#problem").is_displayed()


def test_narrow_window_and_dark_scheme(site, page):
    site.record(*(timestamped(excerpts=("x" * 300,) * 2, name="y" * 300) for _ in range(99)))
    page.open()
    colours = "[getComputedStyle(node).backgroundColor, getComputedStyle(node).color]"
    for scheme in ("light", "dark"):
        emulate(page.browser, width=320, scheme=scheme)
        assert page.each("html, .bars, .name", "node.scrollWidth - node.clientWidth") == [0] * 3
        assert min(page.each(".bar", "Math.min(node.offsetWidth, node.offsetHeight)")) >= 24
        paper, ink = (int(colour[4:].split(",")[0]) for colour in page.each("body", colours)[0])
        assert (paper > 200 > 50 > ink) if scheme == "light" else (ink > 200 > 50 > paper)


def test_older_conversations_are_found_by_name_by_id_and_by_asking_for_more(site, page):
    old = {"conversation": 100, "name": "Alice's trip", "ended_at": 86400 * 366}
    site.record(turn(**old, request_id="first", client_request_id="job-7"))
    site.record(*(turn(**old) for _ in range(70)), *(turn(conversation=n) for n in range(45)))
    page.open()
    assert "Showing 40 of 46" in page.text("#more")
    page.find("#older").click()
    page.wait("#more", "Showing 46 of 46")
    assert "1971" in page.text(".row:last-child")
    page.find("#search").send_keys("alice")
    page.wait("#more", "Showing 1 of 1")
    page.press(Keys.BACKSPACE * 5, "nobody")
    page.wait("#more", "No conversation matches")
    page.press(Keys.BACKSPACE * 6, "job-7")
    page.wait(".name", "Alice's trip")
    assert page.each(".bar", "node.dataset.request") == ["first"]


def test_keyboard_keeps_its_place_while_turns_arrive(site, page):
    def focus():
        return page.each(":focus", "node.dataset.request")

    site.record(turn(conversation=2, request_id="other"))
    site.record(*(turn(request_id=name) for name in "abc"))
    page.open()
    page.find("#search").click()
    page.press(Keys.TAB, Keys.LEFT)
    assert focus() == ["b"]
    site.record(turn(900), turn(conversation=2, request_id="later"))
    page.wait("#span", "last 6 turns")
    assert focus() == ["b"]
    page.press(Keys.ENTER)
    page.wait("dialog[open]", "10 tokens in")
    site.record(turn(5000))
    page.wait("#span", "last 7 turns")
    page.press(Keys.ESCAPE)
    assert focus() == ["b"]
    page.press(Keys.TAB)
    assert focus() == ["later"]


def test_routers_page_shows_each_replicas_faults_and_one_model_at_a_time(site, page):
    disk = {"up": True, "faults": {"write": 3, "read": HOSTILE}, "last_fault": HOSTILE}
    replica = {"role": "both", "state": "up", "in_flight": 0, "requests": 1}
    site.status["models"] = [{"name": name, "running": 1} for name in "ab"]
    site.status["replicas"] = [
        replica | {"url": "first", "model": "a", "tiers": {"disk": disk}},
        replica | {"url": "second", "model": "b"},
    ]
    site.record(turn(90, model="a"), turn(0, model="b", conversation=2))
    page.open()
    assert page.text("#replicas .alarm").endswith(f"Failed writes: 3. The last was: {HOSTILE}")
    page.find("#models").send_keys("a")
    page.wait("#hit-rate", "90%")
    assert page.each("#replicas b, .name") == ["first", "Conversation 1"]
