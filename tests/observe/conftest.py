import pytest

from tests.observe.site import Site


@pytest.fixture
def site():
    site = Site()
    site.start()
    yield site
    site.stop(wait=False)  # uvicorn takes longer to stop than most tests to run
