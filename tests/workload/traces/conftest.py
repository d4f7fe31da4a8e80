import pytest

from tests.support.traces import lines
from warmturn.workload.traces import read_trace


@pytest.fixture
def read(tmp_path):
    """Takes the values of a file's lines, or its bytes, and options."""

    def read(*values, **options):
        data = values[0] if isinstance(values[0], bytes) else lines(*values)
        (tmp_path / "trace").write_bytes(data)
        return read_trace(tmp_path / "trace", **options)

    return read
