"""Tenants in front of servers of other makes."""

import json
import subprocess

import httpx

from tests.router.other import Other
from tests.router.talking import chat, replicas
from tests.support.server import COMMAND, routing
from tests.support.talk import user
from warmturn.router.cache_salt import salted_routes

TENANTS = ("--tenant-header", "X-Tenant", "--admin-key", "admin")


def test_each_tenant_has_a_cache_salt_that_no_other_can_send():
    with (
        Other().serve_model("m", owned_by="sglang") as other,
        routing("--replica", other.url, *TENANTS) as router,
    ):

        def salt(tenant, **fields):
            chat(router, [user("é")], {"x-tenant": tenant}, **fields)
            body = json.loads(other.received[-1][2])
            assert body["messages"] == [user("é")]
            return body["cache_salt"]

        own = salt("a")
        assert salt("a") == own
        assert len({own, salt("b"), salt("b", cache_salt=own), salt("a", cache_salt="x")}) == 4

        sent, tenant = len(other.received), {"x-tenant": "a"}
        for path in ("/v1/messages", "/v1/embeddings", "/v1/completions/"):
            refused = httpx.post(router.url + path, json={}, headers=tenant)
            assert "no cache_salt" in refused.json()["error"]["message"]
        assert len(other.received) == sent

        with Other() as unknown:
            key = {"x-api-key": "admin"}
            httpx.post(f"{router.url}/replicas", json={"url": unknown.url}, headers=key)
            assert "cache_salt" in replicas(router, **key)[unknown.url]["fault"]


def test_router_refuses_to_start_before_a_server_that_takes_no_salt():
    with Other().serve_model("m", owned_by="llamacpp") as other:
        command = [*COMMAND, "route", "--port=0", "--replica", other.url, *TENANTS]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 2
    assert done.stderr.splitlines()[-1].startswith(f"warmturn: cannot use {other.url}")


def test_routes_that_take_a_salt_are_those_that_the_server_describes():
    def taking(name):
        schema = {"schema": {"$ref": f"#/components/schemas/{name}"}}
        return {"post": {"requestBody": {"content": {"application/json": schema}}}}

    schemas = {"New": {"properties": {"cache_salt": {}}}, "Old": {"properties": {}}}
    paths = {"/v1/messages": taking("New"), "/v1/completions": taking("Old")}
    routes = salted_routes("vllm", {"paths": paths, "components": {"schemas": schemas}})
    assert routes == {"/v1/chat/completions", "/v1/responses", "/v1/messages"}
