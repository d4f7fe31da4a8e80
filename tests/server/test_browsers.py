"""Web pages cannot use a server that has no key, and ordinary clients can."""

import subprocess

import httpx
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from tests.support.server import COMMAND, routing
from warmturn.server.browsers import BrowserRules, guard_against_browsers

# These are only ever the values of headers.
PAGE, REBOUND = "https://page.example", "rebound.example:8000"


def passes(rules, host="127.0.0.1:8000", origin=None):
    app, served = FastAPI(), []
    app.post("/")(lambda: served.append(True))
    guard_against_browsers(app, BrowserRules(**rules))
    headers = {"host": host} | ({"origin": origin} if origin else {})
    assert TestClient(app).post("/", headers=headers).is_success == bool(served)
    return bool(served)


@pytest.mark.parametrize(
    "host", ["localhost", "LOCALHOST:80", "127.0.0.2:1", "[::1]:8000", "host.docker.internal:8000"]
)
def test_local_names_and_addresses_pass(host):
    assert passes({}, host)


@pytest.mark.parametrize("host", [REBOUND, "localhost.example", "127.0.0.1.example", "a_localhost"])
def test_other_names_are_refused_only_on_loopback_without_a_key(host):
    assert not passes({}, host)
    assert passes({"has_key": True}, host)
    assert passes({"is_loopback": False}, host)
    assert passes({"allowed_hosts": ["*"]}, host)


def test_hosts_that_are_given_are_enforced_anywhere():
    rules = {"allowed_hosts": ["*.Own.example"], "is_loopback": False, "has_key": True}
    assert passes(rules, "llm.own.example:8000")
    assert passes(rules, "127.0.0.1")
    assert not passes(rules, REBOUND)


@pytest.mark.parametrize("origin", [PAGE, "null", "http://localhost.example"])
def test_pages_are_refused_without_a_key(origin):
    assert not passes({}, origin=origin)
    assert not passes({"is_loopback": False}, origin=origin)
    assert passes({"has_key": True}, origin=origin)
    assert not passes({"has_key": True, "allowed_origins": ["http://a.example"]}, origin=origin)
    assert passes({"allowed_origins": ["*"]}, origin=origin)


def test_page_that_has_taken_the_name_of_a_public_server_changes_nothing():
    assert not passes({"is_loopback": False}, REBOUND, f"http://{REBOUND}")
    assert passes({"allowed_hosts": ["rebound.example"]}, REBOUND, f"http://{REBOUND}")


@pytest.mark.parametrize("origin", ["http://localhost:5173", "vscode-webview://a", "app://."])
def test_local_programs_pass(origin):
    assert passes({}, origin=origin)


def test_server_and_router_refuse_pages_but_for_those_allowed(qwen):
    with routing("--replica", qwen.url, "--allowed-origins", "https://App.example/") as router:
        for url in (qwen.url, router.url):
            for headers, option in (({"origin": PAGE}, "origins"), ({"host": REBOUND}, "hosts")):
                refused = httpx.post(f"{url}/reset_prefix_cache", headers=headers)
                assert refused.status_code == 403
                assert f"--allowed-{option}" in refused.json()["error"]["message"]
        url, allowed = f"{router.url}/v1/completions", {"origin": "https://app.example"}
        asking = {"access-control-request-method": "POST", "access-control-request-headers": "x-a"}
        for response in (
            httpx.options(url, headers=allowed | asking),
            httpx.post(url, json={"prompt": "Hi", "max_tokens": 1}, headers=allowed),
        ):
            assert response.status_code == 200
            assert response.headers["access-control-allow-origin"] == allowed["origin"]


@pytest.mark.parametrize(
    "option", ["--allowed-hosts=a:80", "--allowed-origins=a.example", "--shutdown-timeout=nan"]
)
def test_malformed_option_is_one_line(option):
    done = subprocess.run([*COMMAND, "route", "--port=0", option], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert option.partition("=")[0] in done.stderr
