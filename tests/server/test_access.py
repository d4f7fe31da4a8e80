"""Keys and tenants, and the explanations that each may see."""

import os
import subprocess

import httpx
import pytest

from tests.support.server import COMMAND, routing, serving, wait_for
from tests.support.talk import system, user

USER_ROUTES = [
    "GET /v1/models",
    "GET /v1/models/m",
    "GET /v1/responses/x",
    "DELETE /v1/responses/x",
]
USER_ROUTES += [f"POST /v1/{path}" for path in ("completions", "chat/completions", "responses")]
USER_ROUTES += [f"POST /v1/{path}" for path in ("messages", "messages/count_tokens", "cache_hints")]
USER_ROUTES += ["POST /tokenize", "POST /detokenize"]
ADMIN_ROUTES = ["GET /cache", "POST /reset_prefix_cache", "GET /metrics", "GET /explain"]
ADMIN_ROUTES += ["GET /explain/x", "GET /turns", "GET /dashboard", "GET /dashboard/data"]
ADMIN_ROUTES += ["GET /cache/events", "GET /cache/snapshot", "GET /tokenizer", "GET /identity"]


@pytest.fixture(scope="module")
def server(folder_of):
    keys = ("--api-key", "user", "--admin-key", "admin", "--tenant-header", "X-Tenant")
    with serving(
        folder_of("all_three"), *keys, "--explain-text", "--audit", "1", "--device", "cpu"
    ) as server:
        yield server


def get(server, path, tenant=None):
    headers = {"x-api-key": "admin"} | ({"x-tenant": tenant} if tenant else {})
    return httpx.get(server.url + path, headers=headers)


def chat(server, tenant, clock="77:15", **fields):
    headers = [("authorization", "Bearer user"), *(("x-tenant", each) for each in tenant.split())]
    messages = [system(f"It is {clock}. " + "Be brief. " * 20), user("Hello")]
    body = {"messages": messages, "max_tokens": 2, **fields}
    return httpx.post(f"{server.url}/v1/chat/completions", json=body, headers=headers)


@pytest.mark.parametrize("route", USER_ROUTES + ADMIN_ROUTES)
def test_each_route_takes_only_its_key(server, route):
    method, path = route.split()
    right, wrong = ("user", "admin") if route in USER_ROUTES else ("admin", "user")

    def refused(**options):
        return httpx.request(method, server.url + path, **options).status_code == 401

    assert refused()
    assert refused(headers={"authorization": f"Bearer {wrong}"})
    assert not refused(headers={"authorization": f"Bearer {right}"})
    assert not refused(headers={"x-api-key": right})
    assert refused(auth=("", right)) == (method != "GET")


def test_tenants_share_nothing_whatever_salt_they_send(server):
    def cached(tenant, **fields):
        return chat(server, tenant, **fields).json()["usage"]["prompt_tokens_details"][
            "cached_tokens"
        ]

    assert not cached("a")
    assert cached("a")
    assert not any(
        [cached("b"), cached("c", cache_salt="a"), cached("d", cache_salt='["a", null]')]
    )
    assert not cached("a", cache_salt="own")
    for tenant in ("", "a b"):
        assert "X-Tenant" in chat(server, tenant).json()["error"]["message"]
    wait_for(lambda: get(server, "/cache").json()["counters"]["audits"])
    assert get(server, "/cache").json()["counters"]["audit_mismatches"] == 0


def test_explanation_shows_text_only_to_its_own_tenant(server):
    """No real clock shows these times."""
    chat(server, "e", "77:15")
    reply = chat(server, "e", "77:16").json()
    assert reply["cache_report"]["diverged_at"] == {"token": 18, "message": 0}
    assert "77:15" in get(server, f"/explain/{reply['id']}", "e").text
    assert get(server, f"/explain/{reply['id']}", "f").status_code == 404
    assert "77:1" not in get(server, "/dashboard/data").text
    environment = os.environ | {"WARMTURN_API_KEY": "admin"}
    command = [*COMMAND, "explain", reply["id"], "--url", server.url]
    shown = subprocess.run(
        command, capture_output=True, text=True, env=environment, check=True
    ).stdout
    assert "changed at token 18" in " ".join(shown.split())
    assert "77:1" not in shown


@pytest.fixture(scope="module")
def without_admin_key(folder_of):
    keys = ("--api-key", "user", "--tenant-header", "X-Tenant")
    with (
        serving(folder_of("llama"), *keys, "--device", "cpu", "--threads", "1") as server,
        routing("--replica", server.url, *keys) as router,
    ):
        yield {"server": server, "router": router}


@pytest.mark.parametrize(
    ("front", "of_all_tenants", "totals"),
    [
        ("server", ["GET /cache/events", "GET /cache/snapshot"], ["/identity", "/tokenizer"]),
        ("router", ["POST /replicas", "POST /replicas/remove"], ["/replicas"]),
    ],
)
def test_operators_routes_are_closed_to_tenants_without_an_admin_key(
    without_admin_key, front, of_all_tenants, totals
):
    server, tenant = without_admin_key[front], {"x-tenant": "a"}

    def ask(method, path, headers):
        return httpx.request(method, server.url + path, headers={"x-api-key": "user"} | headers)

    reply = chat(server, "a").json()
    for route in ("POST /reset_prefix_cache?reset_external=true", *of_all_tenants):
        for headers in (tenant, {}):
            assert "needs --admin-key" in ask(*route.split(), headers).json()["error"]["message"]
    for path in ("/cache", "/metrics", "/dashboard/data", *totals):
        assert [ask("GET", path, each).status_code for each in (tenant, {})] == [401, 200]
    assert ask("GET", f"/explain/{reply['id']}", tenant).status_code == 200
    assert chat(server, "a").json()["cache_report"]["reused"]


@pytest.mark.parametrize("front", ["server", "router"])
def test_salts_and_tenants_names_are_bounded(without_admin_key, front):
    server = without_admin_key[front]
    assert chat(server, "t" * 1024, cache_salt="s" * 1024).status_code == 200
    for refused in (chat(server, "t" * 1025), chat(server, "t", cache_salt="s" * 1025)):
        assert refused.json()["error"]["code"] == "limit_exceeded"
