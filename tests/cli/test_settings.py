"""Options from a config file and the environment, counts with a suffix, and vLLM's flags."""

import json
import logging
import os
import re
from pathlib import Path

import pytest
from typer import TyperException
from typer.main import get_command

from tests.support.server import serving
from warmturn.cli import app, environment, vllm_flags
from warmturn.errors import SetupError
from warmturn.sizes import parse_count

ROOT = get_command(app)
KUBERNETES = {
    "WARMTURN_PORT": "tcp://10.0.0.1:8000",
    "WARMTURN_PORT_8000_TCP": "tcp://10.0.0.1:8000",
    "WARMTURN_PORT_8000_TCP_ADDR": "10.0.0.1",
    "WARMTURN_SERVICE_HOST": "10.0.0.1",
    "WARMTURN_SERVICE_PORT_HTTP": "8000",
    "WARMTURN_ROUTER_PORT": "tcp://10.0.0.2:8000",
    "WARMTURN_ROUTER_SERVICE_PORT": "8000",
}


def parsed(name, *arguments):
    parent = ROOT.make_context("warmturn", [name])
    return ROOT.commands[name].make_context(name, list(map(str, arguments)), parent).params


@pytest.fixture
def config(tmp_path):
    def write(content):
        path = tmp_path / "my config.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


def test_server_runs_from_the_documented_file_in_a_kubernetes_pod(folder_of, config):
    page = (Path(__file__).parents[2] / "docs/reference/options.md").read_text()
    path = config(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    variables = os.environ | KUBERNETES | {"WARMTURN_DISKDIR": "x"}
    flags = ["--max_model_len", "0.5k", "--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    with serving(folder_of("llama"), "--config", path, *flags, env=variables) as server:
        assert server.client().models.list().data[0].max_model_len == 500
        assert "speculation" in server.status()
        log = server.log.read_text()
    assert "--enable-auto-tool-choice needs no action" in log
    assert re.findall("WARNING +(WARMTURN.*)", log) == [
        "WARMTURN_DISKDIR is not an option, and is ignored; did you mean WARMTURN_DISK_DIR?"
    ]


def test_command_line_beats_environment_beats_file(config, monkeypatch):
    path = config("model: a\nport: 1\nthreads: 1\nmax_num_seqs: 1\nkv-cache-memory-bytes: 1G")
    monkeypatch.setenv("WARMTURN_PORT", "2")
    monkeypatch.setenv("WARMTURN_THREADS", "2")
    given = parsed("serve", "--port", "3", "--config", path)
    assert (given["port"], given["threads"], given["max_num_seqs"]) == (3, 2, 1)
    assert (given["model"], given["device_cache"]) == ("a", "1G")


def test_values_stay_the_text_that_was_written(config):
    text = "model: 1.10\napi-key: 012345\nserved-model-name: no\nuse-replayssm: yes\nrevision:\n"
    given = parsed("serve", "--config", config(text + "speculative-config: {adaptive: false}"))
    assert (given["model"], given["api_key"]) == ("1.10", "012345")
    assert list(given["served_model_name"]) == ["no"]
    assert (given["use_replayssm"], given["revision"]) == (True, None)
    assert json.loads(given["speculative_config"]) == {"adaptive": False}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_file_from_windows_reads_the_same(config, encoding):
    data = "---\r\n# é\r\nreplica:\r\n  - http://a\r\n  - http://b\r\n".encode(encoding)
    assert list(parsed("route", "--config", config(data))["replica"]) == ["http://a", "http://b"]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("host: a\nprot: 1", "line 2: 'prot' is not an option; did you mean port"),
        ("port: 1\nport: 2", "line 2: port is given twice"),
        ("port: [1, 2]", "port takes one value"),
        ("port: many", "--port"),
        ("api-key:", "api-key is empty"),
        ("config: other.yaml", "not an option"),
        ("- port", "must have lines such as"),
        ("api-key: 'swordfish", "this is not YAML"),
        ("host: &a b\nrevision: *a", "must be in quotes"),
        ("served-model-name: *", "line 1"),
        ("host: é".encode("latin-1"), "UTF-8"),
        pytest.param("host: " + "[" * 5000, "nested too deeply", id="deep"),
        pytest.param("#" * (2 << 20), "too large", id="large"),
    ],
)
def test_bad_file_is_refused_with_its_cause(config, content, words):
    with pytest.raises((SetupError, TyperException)) as caught:
        parsed("serve", "model", "--config", config(content))
    message = getattr(caught.value, "format_message", caught.value.__str__)()
    assert words in message
    assert "swordfish" not in message


def test_kubernetes_variables_are_dropped_and_a_real_port_is_kept(monkeypatch):
    monkeypatch.setattr(os, "environ", KUBERNETES | {"WARMTURN_URL": "a", "WARMTURN_API_KEY": ""})
    environment.drop_service_links()
    assert parsed("serve", "model")["port"] == 8000
    assert list(environment.ignored_variables(ROOT)) == [
        "WARMTURN_API_KEY is empty, and is ignored"
    ]
    os.environ["WARMTURN_PORT"] = "9000"
    environment.drop_service_links()
    assert parsed("serve", "model")["port"] == 9000


@pytest.mark.parametrize(
    ("text", "count"), [("4k", 4000), ("4K", 4096), ("25.6k", 25600), ("1M", 2**20), ("-7", -7)]
)
def test_counts(text, count):
    assert parse_count(text) == count
    assert (
        parsed("serve", "model", f"--max-num-batched-tokens={text}")["max_num_batched_tokens"]
        == count
    )


@pytest.mark.parametrize("port", ["4kb", "1.5", "0.0001k", "k", "66k", "-1"])
def test_count_that_is_malformed_or_out_of_range_is_refused(port):
    with pytest.raises(TyperException):
        parsed("route", f"--port={port}")


@pytest.mark.parametrize("name", [*(name for name in ROOT.commands if name != "cache")])
def test_h_prints_the_help(name, capsys):
    assert app([name, "-h"], "warmturn", standalone_mode=False) == 0
    assert f"warmturn {name}" in capsys.readouterr().out


def test_vllms_flag_is_refused_only_if_it_asks_for_something_else(caplog):
    with caplog.at_level(logging.INFO):
        vllm_flags.check_given(
            parsed("serve", "model", "--pipeline-parallel-size", "1", "--dtype=auto")
        )
    assert len(caplog.messages) == 2
    for flag, words in (
        ("--pipeline-parallel-size=2", "--tensor-parallel-size"),
        ("--gpu-memory-utilization=0.9", "--device-cache"),
        ("--enable-lora", "LoRA"),
    ):
        with pytest.raises(SetupError, match=words):
            vllm_flags.check_given(parsed("serve", "model", flag))
