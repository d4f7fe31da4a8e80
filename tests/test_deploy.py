"""The files for deploying use only options, variables, ports and paths that exist."""

import os
import re
import shlex
from pathlib import Path

import pytest
import yaml
from typer.main import get_command

from warmturn import __version__
from warmturn.cli import app, environment
from warmturn.router.address import ReplicaAddress
from warmturn.server.peers.client import HAND_ON_S

ROOT = Path(__file__).parents[1]
COMPOSE = yaml.safe_load((ROOT / "deploy/compose.yaml").read_text())["services"]
KUBERNETES = list(yaml.safe_load_all((ROOT / "deploy/kubernetes.yaml").read_text()))
PODS = [each["spec"]["template"] for each in KUBERNETES if each["kind"] == "Deployment"]
SERVICES = {each["metadata"]["name"]: each for each in KUBERNETES if each["kind"] == "Service"}
OURS = [pod for pod in PODS if "/warmturn:" in pod["spec"]["containers"][0]["image"]]
DOCKERFILE = (ROOT / "Dockerfile").read_text()
GUIDE = (ROOT / "docs/guides/deployment.md").read_text()
# The most that a server takes to stop after --shutdown-timeout, as the guide lists it.
AFTER_TIMEOUT_S = HAND_ON_S + 2 + 10 + 5


@pytest.fixture
def parse(monkeypatch):
    """Parses a command line with those variables and no others, all of which must be known."""

    def parse(arguments, variables):
        root = get_command(app)
        monkeypatch.setattr(os, "environ", variables)
        assert not list(environment.ignored_variables(root))
        return root.commands[arguments[0]].make_context(arguments[0], arguments[1:]).params

    return parse


def in_image(variables):
    return dict(re.findall(r"(WARMTURN_\w+)=(\S+)", DOCKERFILE)) | variables


@pytest.mark.parametrize("name", ["router", "replica"])
def test_compose_service(parse, name):
    service = COMPOSE[name]
    options = parse(service["command"], in_image(service["environment"]))
    assert (options["host"], options["port"]) == ("0.0.0.0", 8000)
    assert all(options[key] for key in ("api_key", "admin_key", "metrics_key"))
    grace_s = int(service["stop_grace_period"].removesuffix("s"))
    assert grace_s > options["shutdown_timeout"] + AFTER_TIMEOUT_S
    for url in options.get("replica") or [options["remote_cache"]]:
        assert re.search(r"//([\w-]+):", url)[1] in COMPOSE


@pytest.mark.parametrize("pod", OURS, ids=lambda pod: pod["metadata"]["labels"]["app"])
def test_kubernetes_pod(parse, pod):
    (container,) = pod["spec"]["containers"]
    secret = dict(re.findall(r"--from-literal=(\w+)=(\S+)", GUIDE))
    own = {each["name"]: each["value"] for each in container.get("env", ())}
    options = parse(container["args"], in_image(secret | own))
    assert container["image"].endswith(f":{__version__}")
    assert all(options[key] for key in ("api_key", "admin_key", "metrics_key"))
    assert container["ports"] == [{"name": "http", "containerPort": options["port"]}]
    pause_s = int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    needed_s = pause_s + options["shutdown_timeout"] + AFTER_TIMEOUT_S
    assert pod["spec"]["terminationGracePeriodSeconds"] > needed_s
    assert set(re.findall(r"\$\((\w+)\)", str(container))) <= secret.keys()
    for url in options.get("replica", ()):
        ReplicaAddress.parse(url, "both")
    for url in options.get("replica") or [options["remote_cache"]]:
        name, port = re.search(r"([\w-]+):(\d+)$", url).groups()
        assert SERVICES[name]["spec"]["ports"][0]["port"] == int(port)


def test_each_kubernetes_service_selects_a_pod():
    labels = [pod["metadata"]["labels"] for pod in PODS]
    assert all(service["spec"]["selector"] in labels for service in SERVICES.values())


def test_systemd_unit_with_the_guides_files(parse, tmp_path):
    unit = dict(re.findall(r"^(\w+)=(.*)", (ROOT / "deploy/warmturn.service").read_text(), re.M))
    config = tmp_path / "config.yaml"
    config.write_text(re.search(r"```yaml\n(# /etc/warmturn/.*?)```", GUIDE, re.DOTALL)[1])
    arguments = shlex.split(unit["ExecStart"].replace("/etc/warmturn", shlex.quote(str(tmp_path))))
    options = parse(arguments[1:], {})
    assert options["model"]
    assert int(unit["TimeoutStopSec"]) > options["shutdown_timeout"] + AFTER_TIMEOUT_S


def test_dockerfile_copies_files_that_are_in_its_context():
    copied = re.findall(r"^COPY (?!--)(.*) \S+$", DOCKERFILE, re.MULTILINE)
    names = " ".join(copied).split()
    context = (ROOT / ".dockerignore").read_text().split()
    assert {"pyproject.toml", "setup.py", "src"} <= set(names)
    assert all((ROOT / name).exists() and f"!{name}" in context for name in names)
