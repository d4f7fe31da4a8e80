"""The dashboard in a browser."""

from selenium.webdriver import ActionChains

from tests.support.server import wait_for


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

    def press(self, *keys):
        """Types into whatever has the focus."""
        ActionChains(self.browser).send_keys(*keys).perform()

    def explain_last_turn(self, turns):
        """Opens the turn that ended last, once there are that many, and returns what it says."""
        self.wait("#span", f"last {turns} turn")
        self.find(".row:first-child .bar:last-child").click()
        self.wait("dialog[open]", " in, ")
        text = self.text("dialog")
        self.find("#close").click()
        return text
