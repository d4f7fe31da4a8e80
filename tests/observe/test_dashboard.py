import pytest
from selenium.common.exceptions import JavascriptException

from tests.observe.site import timestamped, turn
from tests.support.browser import chromium, emulate
from tests.support.server import wait_for

HOSTILE = "<img src=x onerror=\"document.title='broken'\"></p><script>1</script>&amp;"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


class Page:
    """Each look is one script, since the page may redraw between two."""

    def __init__(self, browser, url):
        self.browser, self._url = browser, url

    def open(self, url=None):
        self.browser.get(f"{url or self._url}/dashboard")
        self.wait("#state", "Live")

    def each(self, selector, expression="node.innerText"):
        script = f"return [...document.querySelectorAll(arguments[0])].map(node => {expression})"
        return self.browser.execute_script(script, selector)

    def text(self, selector):
        return " ".join(" ".join(self.each(selector)).split())

    def wait(self, selector, text):
        wait_for(lambda: text in self.text(selector), timeout_s=30)

    def find(self, selector):
        return self.browser.find_element("css selector", selector)


@pytest.fixture
def page(browser, site):
    emulate(browser)
    yield Page(browser, site.url)
    browser.get("about:blank")
    faults = [entry for entry in browser.get_log("browser") if entry["source"] != "network"]
    assert not faults


def test_it_starts_empty_and_follows_the_server(site, page):
    page.open()
    assert "No request has ended yet" in page.text("#more")
    assert "NaN" not in page.text("main")
    assert page.text("#tiers").startswith(
        "device 60.0 MiB of 100.0 MiB full 30.0 MiB window 10.0 MiB recurrent 20.0 MiB"
    )
    shares = page.each("#tiers .stack > *", "node.offsetWidth / node.parentNode.offsetWidth")
    assert shares == pytest.approx([0.3, 0.1, 0.2], abs=0.01)

    site.status["counters"] |= {"audits": 8, "audit_mismatches": 2}
    site.record(turn(0, {"new": 500}), turn(286, {"evicted": 100, "new": 614}))
    site.record(timestamped(986, conversation=2, name="clock"))
    page.wait("#span", "last 3 turns")
    page.wait("#work .alarm", "Audit mismatches 2")
    assert page.text("#rate") == "75%"
    assert page.each("#causes b") == ["System prompt changed", "Evicted"]
    assert "Message 0 (system) changed at token 14" in page.text("#causes")
    assert page.each(".name") == ["clock", "Conversation 1"]
    drawn = (
        "[node.className, node.getBoundingClientRect().height / node.closest('.bars').offsetHeight]"
    )
    kinds, heights = zip(*page.each(".row:last-child .bar > *", drawn), strict=True)
    assert kinds == ("needed", "reused", "needed", "missed")
    assert heights == pytest.approx([0.5, 0.286, 0.614, 0.1], abs=0.01)
    fetched = page.browser.execute_script("return performance.getEntriesByType('resource')")
    assert {entry["name"] for entry in fetched} == {f"{site.url}/dashboard/data"}


def test_bar_opens_its_request_and_client_text_stays_text(site, page):
    site.monitor.model_name = HOSTILE
    site.record(timestamped(excerpts=(HOSTILE, HOSTILE), name=HOSTILE, request_id=f"?{HOSTILE}"))
    page.open()
    page.find(".bar").click()
    page.wait("dialog[open]", "9,826 tokens in")
    assert "Move what changes" in page.text("dialog")
    assert page.each("#model, .name") == [HOSTILE, HOSTILE]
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


def test_key_in_the_address_and_salt_in_the_box(site, page):
    site.key = "secret"
    site.record(turn(name="private", salt="sél中"))
    page.open(site.url.replace("//", "//me:secret@"))
    assert page.each(".name") == ["Conversation 1"]
    page.find("#salt").send_keys("sél中")
    page.wait(".name", "private")


def test_it_says_when_the_server_fails_or_is_gone_and_recovers(site, page):
    site.record(turn(name="kept"))
    page.open()
    site.fault = "the engine has stopped"
    page.wait("#problem", "answered 503: the engine has stopped")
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
        assert page.each("html, .bars", "node.scrollWidth - node.clientWidth") == [0, 0]
        assert min(page.each(".bar", "node.offsetWidth")) >= 2
        paper, ink = (int(colour[4:].split(",")[0]) for colour in page.each("body", colours)[0])
        assert (paper > 200 > 50 > ink) if scheme == "light" else (ink > 200 > 50 > paper)
