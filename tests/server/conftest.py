import pytest

from tests.support.scripted import serving_scripted


@pytest.fixture(scope="session")
def qwen_server(talker, template_of):
    options = ("--max-model-len", "8192", "--max-num-seqs", "1", "--max-queued-requests", "2")
    with serving_scripted(talker, template_of("qwen3_5_think"), *options) as server:
        yield server


@pytest.fixture
def qwen(qwen_server):
    """A scripted model behind Qwen3.5's template, which is strict and rewrites history."""
    qwen_server.follow({})
    assert qwen_server.post("/reset_prefix_cache").status_code == 200
    return qwen_server
