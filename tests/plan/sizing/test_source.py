"""Where a config may come from, and how it may be saved."""

import json
import subprocess
import sys

import huggingface_hub
import pytest

from tests.support.models import SMOLLM2
from warmturn.errors import SetupError
from warmturn.plan.sizing import read_sizing

LLAMA = {"model_type": "llama", "num_hidden_layers": 2, "num_attention_heads": 3, "head_dim": 5}


@pytest.fixture
def asked(monkeypatch):
    """Stands in for a hub that has no models, and lists what it was asked for."""
    asked = []

    def download(*what):
        asked.append(what)
        raise RuntimeError("404.\n\nRepository not found")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return asked


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_or_its_folder_is_read_in_any_usual_encoding(encoding, tmp_path):
    path = tmp_path / "config.json"
    path.write_text(json.dumps(LLAMA, indent=1), encoding, newline="\r\n")
    assert read_sizing(str(path)).layout.full_bytes_per_token == 2 * 2 * 3 * 5 * 2
    assert read_sizing(str(tmp_path)) == read_sizing(str(path))


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"", "not valid JSON"),
        (b'{\n"a": 1,,}', "not valid JSON.*line 2"),
        (b"\x80\x81\x82\x83", "not valid JSON"),
        (b"[]", "does not hold a JSON object"),
    ],
)
def test_a_bad_file_is_named(content, problem, tmp_path):
    (tmp_path / "bad.json").write_bytes(content)
    with pytest.raises(SetupError, match=f"bad.json.*{problem}"):
        read_sizing(str(tmp_path / "bad.json"))


@pytest.mark.parametrize("name", ["llama.json", "models/llama.json", "./llama", "a/b/c", "."])
def test_a_missing_path_is_not_taken_for_a_hub_id(name, asked, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SetupError, match=r"cannot read .*No such file"):
        read_sizing(name)
    assert not asked


def test_an_unknown_id_is_reported_in_one_line(asked):
    with pytest.raises(SetupError, match=r"'nobody/nothing'.*404\. Repository not found"):
        read_sizing("nobody/nothing")
    assert asked == [("nobody/nothing", "config.json")]


def test_a_hub_id_is_sized_without_torch_or_transformers():
    script = (
        "import sys; from warmturn.plan.sizing import read_sizing\n"
        f"print(read_sizing({SMOLLM2!r}).layout.full_bytes_per_token)\n"
        "print({'torch', 'transformers'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.split() == [str(30 * 2 * 3 * 64 * 2), "set()"]
