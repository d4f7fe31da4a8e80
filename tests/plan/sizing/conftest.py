import json

import pytest

from warmturn.plan.sizing import read_sizing


@pytest.fixture
def size(tmp_path):
    """Takes a config's fields, and the options of `read_sizing`."""

    def size(fields, *options, **named):
        (tmp_path / "config.json").write_text(json.dumps(fields))
        return read_sizing(str(tmp_path), *options, **named)

    return size
