import json
from typing import get_args, get_type_hints

import pytest

from tests.observe.site import timestamped, turn
from warmturn.observe import views
from warmturn.observe.journal import Journal, Viewer
from warmturn.observe.turn import Change


def findings(each):
    (explained,) = views.request([each], each.request_id)["turns"]
    return explained["findings"]


@pytest.mark.parametrize(
    ("kind", "role", "what", "remedy"),
    [
        ("message", "system", "message 3 (system) changed at token 1,200", "a time or an id"),
        ("message", "developer", "message 3 (developer) changed", "a time or an id"),
        ("message", "assistant", "message 3 (assistant) changed", "send replies back unchanged"),
        ("message", "tool", "message 3 (tool) changed", "trim old messages"),
        ("message", "a secret", "message 3 changed", "move what changes to the end"),
        ("tool_order", None, "another order", "sort the tools"),
        ("template", "assistant", "rendered message 3 (assistant) differently", "--chat-template"),
    ],
)
def test_remedy_fits_what_changed(kind, role, what, remedy):
    change = Change(kind=kind, role=role)
    (finding,) = findings(turn(1200, {"diverged": 80}, at=(1200, 3), change=change))
    assert what in finding["what"]
    assert remedy in finding["remedy"]


@pytest.mark.parametrize("kind", get_args(get_type_hints(Change)["kind"]))
def test_every_kind_of_change_has_a_remedy(kind):
    (finding,) = findings(turn(7, {"diverged": 80}, at=(7, None), change=Change(kind=kind)))
    assert (finding["cause"], finding["group"]) == ("diverged", "changed")
    assert "token 7" in finding["what"]
    assert finding["remedy"]


def test_each_computed_token_is_in_one_finding_and_the_avoidable_come_first():
    each = turn(64, {"new": 500, "no_checkpoint": 12, "evicted": 90}, rewritten_tokens=30)
    assert [(finding["reason"], finding["tokens"]) for finding in findings(each)] == [
        ("evicted", 90),
        ("rewritten", 30),
        ("no_checkpoint", 12),
        ("new", 470),
    ]


def test_no_remedy_is_urged_for_the_few_tokens_that_no_checkpoint_usually_costs():
    turns = [turn(0, {"no_checkpoint": 24})] * 10
    (cost,) = views.summary(turns)["costliest"]
    assert (cost["tokens"], cost["remedy"]) == (240, None)
    (cost,) = views.summary([*turns, turn(0, {"no_checkpoint": 400})])["costliest"]
    assert "cache_control" in cost["remedy"]


def test_cause_without_words_of_its_own_is_still_a_listed_miss():
    summary = views.summary([turn(30, {"sunspots": 10})])
    assert summary["cross_turn_hit_rate"] == 0.75
    assert [(cost["title"], cost["tokens"]) for cost in summary["costliest"]] == [("sunspots", 10)]


def test_summary_ranks_by_total_cost_and_names_the_worst_turn():
    evictions = [turn(0, {"evicted": tokens, "new": 5000}) for tokens in (300, 500, 400)]
    summary = views.summary([timestamped(1000), *evictions, turn(99, {"last_token": 1})])
    evicted, changed = summary["costliest"]
    assert (evicted["reason"], evicted["tokens"], evicted["turns"]) == ("evicted", 1200, 3)
    assert evicted["example"] == {"request_id": evictions[1].request_id, "tokens": 500}
    assert (changed["reason"], changed["tokens"]) == ("system_changed", 1000)
    assert summary["tokens"] == {"reused": 113, "changed": 1000, "missed": 1200, "needed": 15001}


def test_overview_is_bounded_and_keeps_the_latest():
    short = [turn(conversation=number) for number in range(1, views.ROWS + 5)]
    long = [turn(3, conversation=0) for _ in range(views.BARS + 5)]
    overview = views.overview([*long[:-1], *short, long[-1]])
    first, second = overview["rows"][:2]
    assert (overview["conversations"], len(overview["rows"])) == (views.ROWS + 5, views.ROWS)
    assert (first["conversation"], second["conversation"]) == (0, views.ROWS + 4)
    assert [bar["request_id"] for bar in first["bars"]] == [each.request_id for each in long[5:]]
    assert (first["turns"], first["tokens"]["reused"]) == (len(long), 3 * len(long))


def test_journal_is_bounded_in_turns_and_in_the_length_of_names():
    journal = Journal(kept_turns=2)
    for number in range(3):
        journal.add(turn(conversation=number, name="x" * 100_000))
    kept = [(each.conversation, len(each.name)) for each in journal.seen_by(Viewer())]
    assert kept == [(1, 201), (2, 201)]


@pytest.mark.parametrize("path", ["/explain", "/explain/theirs", "/turns", "/dashboard/data"])
def test_text_is_shown_only_for_its_own_salt_and_the_salt_never(site, path):
    excerpts = ("private then", "private now")
    site.record(timestamped(9812, excerpts, request_id="theirs", name="private", salt="pepper"))
    for headers in ({}, {"x_cache_salt": "other"}):
        text = site.get(path, **headers).text
        assert "9812" in text
        assert "private" not in text
        assert "pepper" not in text
    response = site.get(path, x_cache_salt="pepper")
    assert "private now" in response.text
    assert "pepper" not in response.text
    assert response.headers["cache-control"] == "no-store"


def test_tenant_learns_nothing_of_the_turns_of_others(site):
    site.record(turn(request_id="ours", salt="a"))
    before = site.get("/explain", x_tenant="a").json()
    unknown = site.get("/explain/theirs", x_tenant="a")
    site.record(timestamped(request_id="theirs", salt="b", conversation=2), turn(conversation=3))
    assert site.get("/explain", x_tenant="a").json() == before
    hidden = site.get("/explain/theirs", x_tenant="a")
    assert (hidden.status_code, hidden.text) == (404, unknown.text)
    (row,) = site.get("/dashboard/data", x_tenant="a").json()["rows"]
    assert [bar["request_id"] for bar in row["bars"]] == ["ours"]


def test_lone_surrogate_in_a_name_does_not_break_the_page_for_everyone(site):
    site.record(turn(name="\ud800"))
    assert json.loads(site.get("/dashboard/data").content)["rows"][0]["name"] == "\ud800"


def test_journal_keeps_only_the_start_of_a_long_role():
    journal, change = Journal(), Change(kind="message", role="r" * 100_000)
    journal.add(turn(7, {"diverged": 80}, at=(7, 0), change=change))
    assert len(journal.seen_by(Viewer())[0].change.role) < 300


def test_two_hit_rates_have_two_names():
    summary = views.summary([turn(0, {"new": 100}), turn(100, {"new": 200})])
    assert (summary["hit_rate"], summary["cross_turn_hit_rate"]) == (0.25, 1)


@pytest.mark.parametrize(
    ("change", "message", "what"),
    [
        (Change(kind="removal", role="system"), 0, "the system prompt was removed, so"),
        (Change(kind="removal"), 0, "the start of the conversation was removed, so"),
        (Change(kind="removal", role="system"), 4, "a system message was removed after message 3"),
        (Change(kind="removal"), 1, "one or more messages were removed after message 0"),
        (Change(kind="message", role="system", is_added=True), 0, "message 0 (system) was added"),
    ],
)
def test_words_for_a_message_that_came_or_went(change, message, what):
    (finding,) = findings(turn(7, {"diverged": 80}, at=(7, message), change=change))
    assert finding["what"].startswith(what)


def test_guess_is_never_the_example_when_a_turn_is_certain():
    change = Change(kind="message", role="system", is_guess=True)
    guess = turn(7, {"diverged": 80}, at=(7, 0), change=change)
    assert views.summary([guess])["costliest"][0]["title"] == "A guess: System prompt changed"
    (cost,) = views.summary([guess, timestamped(9, request_id="sure")])["costliest"]
    assert (cost["example"]["request_id"], cost["guess"], cost["guessed_turns"]) == (
        "sure",
        None,
        1,
    )


def test_clients_own_id_and_name_are_seen_and_found_only_with_their_salt(site):
    site.record(turn(client_request_id="alice-1", name="alice", salt="pepper"))
    for headers, is_own in [({}, False), ({"x_cache_salt": "pepper"}, True)]:
        assert [
            "alice" in site.get("/turns", **headers).text,
            site.get("/explain/alice-1", **headers).is_success,
            bool(site.get("/turns?search=alice", **headers).json()["turns"]),
            bool(site.get("/dashboard/data?search=alice", **headers).json()["rows"]),
        ] == [is_own] * 4


def test_clients_own_id_is_bounded_and_cannot_pass_for_a_responses(site):
    site.record(turn(request_id="real"), turn(client_request_id="real"))
    site.record(turn(client_request_id="x" * 5000))
    assert [each["request_id"] for each in site.get("/explain/real").json()["turns"]] == ["real"]
    (found,) = site.get("/explain/" + "x" * 5000).json()["turns"]
    assert len(found["client_request_id"]) == 201


@pytest.mark.parametrize("query", ["limit=0", "limit=x", "limit=4097", "after=nan", "after="])
def test_bad_query_is_refused_by_name(site, query):
    message = site.get(f"/turns?{query}").json()["error"]["message"]
    assert message.startswith(f"{query.partition('=')[0]} must be")
