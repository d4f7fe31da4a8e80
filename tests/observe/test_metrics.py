import re
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families as parse

from tests.observe.site import MIB, timestamped, turn
from warmturn.observe.journal import KEPT_TURNS
from warmturn.observe.monitor import Monitor


def scrape(site):
    """Values by name, and by the values of any labels but the model's."""
    response = site.get("/metrics")
    assert response.headers["content-type"].startswith("text/plain; version=0.0.4")
    values = {}
    for family in parse(response.text):
        for name, labels, value, *_ in family.samples:
            assert labels.pop("model_name") == "m"
            key = (name, *labels.values()) if labels else name
            assert key not in values
            values[key] = value
    return values


def test_tokens_by_tier_and_by_cause(site):
    site.record(
        turn(0, {"new": 1000}),
        turn({"device": 500, "host": 100}, {"evicted": 150, "no_checkpoint": 50, "new": 40}),
        turn(199, {"last_token": 1}, outcome="length"),
        turn(1, {"diverged": 300, "new": 20}, rewritten_tokens=8),
        turn(report=None, outcome="abort", output_tokens=0),
    )
    expected = {
        "warmturn:cross_turn_hit_rate": 0.8,
        "warmturn:reusable_tokens_total": 1000,
        ("warmturn:reused_tokens_total", "device"): 700,
        ("warmturn:reused_tokens_total", "host"): 100,
        ("warmturn:computed_tokens_total", "new"): 1060,
        ("warmturn:computed_tokens_total", "evicted"): 150,
        ("warmturn:computed_tokens_total", "diverged"): 300,
        "warmturn:rewritten_tokens_total": 8,
        "vllm:prompt_tokens_total": 2361,
        "vllm:prefix_cache_queries_total": 2361,
        "vllm:prefix_cache_hits_total": 700,
        "vllm:prompt_tokens_cached_total": 800,
        "vllm:generation_tokens_total": 20,
        ("vllm:request_success_total", "stop"): 3,
        ("vllm:request_success_total", "length"): 1,
        ("vllm:request_success_total", "abort"): 1,
    }
    values = scrape(site)
    assert {key: values[key] for key in expected} == expected


def test_state_of_the_engine(site):
    expected = {
        ("warmturn:capacity_bytes", "device"): 100 * MIB,
        ("warmturn:pinned_bytes", "device"): 25 * MIB,
        ("warmturn:used_bytes", "window", "device"): 10 * MIB,
        ("warmturn:moved_bytes_total", "recurrent", "device"): 7 * MIB,
        "warmturn:idle_prefill_tokens_total": 9,
        "vllm:kv_cache_usage_perc": 0.25,  # vLLM counts what is only cached as free
        "vllm:num_requests_running": 2,
        "vllm:num_requests_waiting": 3,
        "vllm:num_preemptions_total": 4,
    }
    values = scrape(site)
    assert {key: values[key] for key in expected} == expected


def test_histograms_hold_the_times_that_they_were_given(site):
    site.record(turn(queue_s=0.25, first_token_s=1.0, total_s=4.0), turn(queue_s=8.0, total_s=8.0))
    for gap_s in (0.02, 0.04, 0.04):
        site.monitor.token_gap(gap_s)
    values = scrape(site)
    for name, count, total_s in [
        ("request_queue_time", 2, 8.25),
        ("time_to_first_token", 1, 1.0),
        ("inter_token_latency", 3, 0.1),
        ("e2e_request_latency", 2, 12.0),
    ]:
        assert values[f"vllm:{name}_seconds_count"] == count
        assert values[f"vllm:{name}_seconds_sum"] == pytest.approx(total_s)
    assert values["vllm:inter_token_latency_seconds_bucket", "0.03"] == 1


def test_counters_start_at_zero_and_the_rate_waits_for_a_history(site):
    site.record(turn(0, {"new": 50}))
    values = scrape(site)
    assert values["warmturn:computed_tokens_total", "evicted"] == 0
    assert values["warmturn:reused_tokens_total", "device"] == 0
    assert "warmturn:cross_turn_hit_rate" not in values


def test_http_responses_have_bounded_labels_and_the_build_has_its_version(site):
    for method in ("BREW", "STEEP"):
        site.monitor.process_metrics.count_response(method, None, 404)
    site.monitor.process_metrics.count_response("POST", "/v1/messages", 429)
    values = scrape(site)
    assert values["http_requests_total", "404", "none", "other", "4xx"] == 2
    assert values["http_requests_total", "429", "/v1/messages", "POST", "4xx"] == 1
    (build,) = (key for key in values if key[0] == "warmturn:build_info")
    assert build[-1] == version("warmturn")


def test_counters_outlast_the_journal(site):
    site.record(*[turn(1)] * (KEPT_TURNS + 10))
    assert scrape(site)["vllm:prefix_cache_hits_total"] == KEPT_TURNS + 10


def test_no_client_text_and_any_model_name(site):
    model = 'C:\\models\\"new"\nline'
    monitor = Monitor(model)
    monitor.record(timestamped(excerpts=("private", "private"), name="private", salt="private"))
    text = monitor.render_metrics(site.status).decode()
    assert "private" not in text
    names = {sample.labels["model_name"] for family in parse(text) for sample in family.samples}
    assert names == {model}


def test_manual_lists_the_metrics_that_are_served(site):
    site.status["counters"] |= dict.fromkeys(["audits", "audit_tokens", "audits_skipped"], 0)
    site.status["counters"] |= {"audit_mismatches": 0, "recomputed_after_preemption": 0}
    shared = ["peer_lent_bytes", "peer_spilled_bytes", "peer_adopted_tokens"]
    site.status["counters"] |= dict.fromkeys(shared, 0)
    served = set(re.findall(r"# TYPE (\S+)", site.get("/metrics").text))
    manual = (Path(__file__).parents[2] / "docs/reference/metrics.md").read_text()
    section = manual.partition("\n## The server\n")[2].partition("\n## ")[0]
    listed = set(re.findall(r"`((?:vllm:|warmturn:|http_|process_)\w+)`", section))
    if sys.platform != "linux":
        listed = {name for name in listed if not name.startswith("process_")}
    assert {name for name in served if not name.endswith("_created")} == listed
