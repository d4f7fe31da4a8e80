import pytest

from tests.observe.page import Page
from tests.observe.site import Site
from tests.support.browser import chromium, emulate


@pytest.fixture
def site():
    site = Site()
    site.start()
    yield site
    site.stop(wait=False)  # uvicorn takes longer to stop than most tests to run


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, site):
    """It opens the site's dashboard, unless it is given another address."""
    emulate(browser)
    yield Page(browser, site.url)
    browser.get("about:blank")
    faults = [entry for entry in browser.get_log("browser") if entry["source"] != "network"]
    assert not faults
