"""One router in front of several models."""

import json
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families as parse

from tests.router.other import Other
from tests.router.talking import SMALL, cached, chat, go_on, replicas, serving_as, words
from tests.support.server import COMMAND, routing, serving, wait_for
from tests.support.talk import user
from warmturn.workload.traces import read_trace


@pytest.fixture(scope="module")
def fleet(folder_of, talker, tmp_path_factory):
    """Two replicas of `m`, of which one is also `alias`, and one of `org/b`."""
    trace = tmp_path_factory.mktemp("trace") / "trace.jsonl"
    with ExitStack() as stack:
        servers = [
            stack.enter_context(serving(folder_of("llama"), *SMALL)),
            stack.enter_context(serving_as("org/b", talker, "--host-cache", "16MiB")),
            stack.enter_context(
                serving(folder_of("llama"), *SMALL, "--served-model-name", "alias")
            ),
        ]
        given = [part for each in servers for part in ("--replica", each.url)]
        router = stack.enter_context(routing(*given, "--trace-log", trace))
        router.urls = {"m": {servers[0].url, servers[2].url}, "org/b": {servers[1].url}}
        router.urls["alias"] = {servers[2].url}
        router.trace = trace
        yield router


def series(router, name):
    """A metric's sum for each model."""
    sums = {}
    for family in parse(httpx.get(f"{router.url}/metrics").text):
        for sample in family.samples:
            if sample.name == name:
                model = sample.labels["model_name"]
                sums[model] = sums.get(model, 0) + sample.value
    return sums


def models_of(router):
    return [each["model"] for each in replicas(router).values()]


def test_request_goes_only_to_the_replicas_of_the_model_that_it_names(fleet):
    for name, urls in fleet.urls.items():
        assert {chat(fleet, [user(words(200))], model=name).replica for _ in range(4)} == urls
        for path, body in [
            ("/tokenize", {"prompt": "Hello"}),
            ("/v1/messages/count_tokens", {"messages": [user("Hello")]}),
        ]:
            response = fleet.post(path, model=name, **body)
            assert response.status_code == 200
            assert response.headers["x-warmturn-replica"] in urls
    assert {chat(fleet, [user(words(200))]).replica for _ in range(4)} == fleet.urls["m"]
    assert series(fleet, "warmturn:retries_total") == {"m": 0, "org/b": 0}


def test_every_model_is_listed_and_an_unknown_name_is_told_of_them(fleet):
    client = fleet.client()
    assert [each.id for each in client.models.list()] == ["m", "alias", "org/b"]
    assert client.models.retrieve("org/b").id == "org/b"
    for path in ("/v1/chat/completions", "/v1/messages", "/tokenize", "/v1/cache_hints"):
        refused = fleet.post(path, model="c", messages=[user("?")])
        assert refused.status_code == 404
        assert "'m', 'alias', 'org/b'" in refused.json()["error"]["message"]
    assert httpx.head(f"{fleet.url}/health").status_code == 200


def test_http_statuses_are_counted_for_the_model_that_was_asked(fleet):
    assert fleet.post("/v1/completions", model="org/b", prompt="?", top_p=7).status_code == 400
    assert fleet.post("/v1/completions", model="nobody's", prompt="?").status_code == 404

    def counted():
        samples = [
            s for each in parse(httpx.get(f"{fleet.url}/metrics").text) for s in each.samples
        ]
        found = [each.labels for each in samples if each.labels.get("handler") == "/v1/completions"]
        return {(each["model_name"], each["code"]) for each in found}

    wait_for(lambda: counted() == {("org/b", "400"), ("", "404")})


def test_long_request_id_comes_back_through_the_router(fleet):
    request_id = "x" * 20_000
    response = httpx.post(
        f"{fleet.url}/v1/responses",
        json={"model": "m", "input": "?", "max_output_tokens": 1},
        headers={"x-request-id": request_id},
        timeout=120,
    )
    assert (response.status_code, response.headers["x-request-id"]) == (200, request_id)


def test_route_that_is_unsupported_route_gets_a_replicas_own_answer(fleet):
    body = {"model": "an-embedder", "input": "?"}
    direct = httpx.post(f"{min(fleet.urls['m'])}/v1/embeddings", json=body)
    routed = fleet.post("/v1/embeddings", **body)
    assert (routed.status_code, routed.json()) == (direct.status_code, direct.json())


def test_one_history_sent_to_two_models_is_tokenised_and_explained_for_each(fleet):
    counted = "warmturn:replica_prompt_tokens_total"
    before = [series(fleet, name) for name in (counted, "vllm:prompt_tokens_total")]
    messages = [user("The tokenizers differ. " * 20)]
    tokens = {}
    turns = []
    for name in ("m", "org/b"):
        first = chat(fleet, messages, model=name, session_id="both")
        second = chat(fleet, go_on(messages), model=name, session_id="both")
        assert cached(second) > cached(first)
        tokens[name] = sum(each.data["usage"]["prompt_tokens"] for each in (first, second))
        for each in (first, second):
            turns += httpx.get(f"{fleet.url}/explain/{each.data['id']}").json()["turns"]
    assert tokens["m"] != tokens["org/b"]
    for was, name in zip(before, (counted, "vllm:prompt_tokens_total"), strict=True):
        assert {model: now - was[model] for model, now in series(fleet, name).items()} == tokens
    numbers = [turn["conversation"] for turn in turns]
    assert numbers[0] == numbers[1] != numbers[2] == numbers[3]
    assert turns[2]["cache_report"]["computed"].keys() == {"new"}
    wait_for(lambda: len(list(fleet.trace.parent.iterdir())) == 2)
    (other,) = fleet.trace.parent.glob("trace.org_b-*.jsonl")
    wait_for(lambda: other.read_text().endswith("\n"))
    assert read_trace(other).format == "warmturn log"


def test_stored_responses_and_hints_find_their_model(fleet):
    made = fleet.post("/v1/responses", model="org/b", input="?", max_output_tokens=2).json()
    more = {"input": "?", "previous_response_id": made["id"], "max_output_tokens": 2}
    assert fleet.post("/v1/responses", **more).json()["model"] == "org/b"
    assert fleet.post("/v1/responses", model="m", **more).status_code in (400, 404)
    (url,) = fleet.urls["org/b"]
    direct = httpx.post(f"{url}/v1/responses", json=more).json()
    assert fleet.client().responses.retrieve(direct["id"]).model == "org/b"

    chat(fleet, [user("Hello")], model="org/b", session_id="named")
    hint = {"session_id": "named", "cache_hints": {"finished": True}}
    assert fleet.post("/v1/cache_hints", model="m", **hint).json() == {"known": False}
    assert fleet.post("/v1/cache_hints", model="org/b", **hint).json() == {"known": True}


@pytest.mark.parametrize("stream", [False, True])
def test_log_has_a_line_for_each_request_with_its_cause_and_no_text(fleet, stream):
    def line_of(request_id, **body):
        url = f"{fleet.url}/v1/chat/completions"
        body |= {"model": "org/b", "max_tokens": 2, "stream": stream}
        response = httpx.post(url, json=body, headers={"x-request-id": request_id}, timeout=120)
        assert response.headers.get_list("x-request-id") == [request_id]
        find = lambda: re.findall(f".*client_request_id={request_id} .*", fleet.log.read_text())  # noqa: E731
        (line,) = wait_for(find)
        assert f" id={response.headers['request-id']} " in line
        return line

    messages = [user("A secret. " + words(300))]
    line_of(f"first-{stream}", messages=messages, session_id=f"log-{stream}")
    messages = go_on([user(messages[0]["content"][:200] + words(200))])
    line = line_of(f"second-{stream}", messages=messages, session_id=f"log-{stream}")
    (url,) = fleet.urls["org/b"]
    for part in (" 200 ", "model=org/b", f"replica={url}", "reused=device:", "diverged:"):
        assert part in line
    line = line_of(f"bad-{stream}", messages=messages, temperature=-1)
    assert " 400 " in line
    assert "error=invalid_value" in line
    assert "secret" not in fleet.log.read_text()


def test_grafana_dashboard_names_only_metrics_and_labels_that_are_exported(fleet):
    chat(fleet, [user("Hello")], model="org/b")
    exported = {}
    for url in (fleet.url, *fleet.urls["org/b"]):
        for family in parse(httpx.get(f"{url}/metrics").text):
            for name, labels, *_ in family.samples:  # Prometheus adds the other two labels.
                exported.setdefault(name, {"job", "instance"}).update(labels)
    dashboard = json.loads((Path(__file__).parents[2] / "deploy/grafana.json").read_text())
    targets = [target for panel in dashboard["panels"] for target in panel["targets"]]
    variables = [each for each in dashboard["templating"]["list"] if each["type"] == "query"]
    for variable in variables:
        name, label = re.fullmatch(r"label_values\(([\w:]+).*, (\w+)\)", variable["query"]).groups()
        assert label in exported[name]
    for target in targets:
        query = target["expr"]
        kept = set(re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query))))
        assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= kept
        selectors = re.findall(r"([\w:]+){(.*?)}", query)
        assert selectors
        for name, matchers in selectors:
            if sys.platform == "linux" or not name.startswith("process_"):
                assert kept.union(re.findall(r"(\w+)=", matchers)) <= exported[name]


def test_servers_of_another_make_and_a_model_that_is_down_renamed_or_removed(talker):
    with (
        Other().serve_model("a") as first,
        Other().serve_model("b") as second,
        Other() as nameless,
        routing(
            *("--replica", first.url, "--replica", nameless.url, "--replica", second.url),
            *("--model-for", f"b={talker}"),
        ) as router,
    ):

        def ask(**fields):
            response = router.post("/v1/chat/completions", messages=[user("?")], **fields)
            return response.headers.get("x-warmturn-replica", response.status_code)

        assert "which model" in replicas(router)[nameless.url]["fault"]
        assert [ask(model=name) for name in "abc"] == [first.url, second.url, 404]
        assert "estimated for" not in router.log.read_text()
        second.behave = lambda handler: handler.answer({})
        form = {"data": {"model": "b"}, "files": {"file": b"sound"}}
        heard = httpx.post(f"{router.url}/v1/audio/transcriptions", **form)
        assert heard.headers["x-warmturn-replica"] == second.url

        first.health = 500
        wait_for(lambda: replicas(router)[first.url]["state"] == "down")
        assert [ask(), ask(model="a"), ask(model="b")] == [503, 503, second.url]

        router.post("/replicas/remove", url=nameless.url)
        router.post("/replicas/remove", url=first.url)
        wait_for(lambda: models_of(router) == ["b"])
        assert [ask(), ask(model="a"), ask(model="c")] == [second.url, 404, second.url]

        first.health = 200
        router.post("/replicas", url=first.url)
        assert ask() == first.url
        first.serve_model("any", any_name=True)
        wait_for(lambda: models_of(router) == ["b", "any"])
        assert [ask(model=name) for name in "abc"] == [first.url, second.url, first.url]


def test_model_option_waits_for_a_model_without_its_own_and_a_misspelt_name_is_reported(talker):
    with (
        Other().serve_model("b") as early,
        Other().serve_model("a") as late,
        routing(
            *("--replica", early.url, "--replica", late.url, "--model", talker),
            *("--model-for", f"b={talker}", "--chat-template-for", "bb={{ messages }}"),
        ) as router,
    ):
        assert models_of(router) == ["b", "a"]
        log = router.log.read_text()
    assert "estimated" not in log
    assert "--chat-template-for names 'bb'" in log


def test_metrics_key_opens_only_the_metrics_which_name_the_model():
    keys = ("--api-key", "user", "--admin-key", "admin", "--metrics-key", "scraper")
    with (
        Other().serve_model("a") as other,
        routing("--replica", other.url, *keys) as router,
    ):
        headers = {"authorization": "Bearer scraper"}
        assert httpx.post(f"{router.url}/reset_prefix_cache", headers=headers).status_code == 401
        assert httpx.get(f"{router.url}/metrics").status_code == 401
        text = httpx.get(f"{router.url}/metrics", headers=headers).text
    samples = [sample for family in parse(text) for sample in family.samples]
    assert {each.labels["model_name"] for each in samples} == {"a"}
    refused = [each for each in samples if each.labels.get("code") == "401"]
    assert {each.labels["handler"] for each in refused} == {"/reset_prefix_cache", "/metrics"}


@pytest.mark.parametrize(
    ("option", "expected"),
    [("--model-for=folder", "NAME=MODEL"), ("--chat-template-for=b=absent.jinja", "absent.jinja")],
)
def test_wrong_option_for_one_model_stops_the_router(option, expected):
    command = [*COMMAND, "route", "--port", "0", option]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, expected in done.stderr) == (2, True)
