"""What the connector takes at start-up, and what it refuses by name."""

import subprocess
import sys
from functools import reduce
from types import SimpleNamespace as Bag

import pytest

from tests.connector import mock_modules as mock
from warmturn.cache.keys import Paging
from warmturn.errors import SetupError
from warmturn.integrations.vllm.groups import CacheGroups
from warmturn.integrations.vllm.options import ConnectorOptions, why_verify_first


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "needs a tier"),
        ({"host_cash": "1MiB"}, "no option 'host_cash', only .*host_cache"),
        ({"host_cache": "lots"}, "lots"),
        ({"host_cache": True}, "host_cache must be"),
        ({"disk_dir": ""}, "disk_dir must be"),
        ({"host_cache": "1MiB", "disk_cache": "1MiB"}, "disk_dir must name a folder"),
        ({"remote_cache": "http://store"}, "remote_cache must begin with"),
        ({"host_cache": "1MiB", "policy": "best"}, "best"),
        ({"host_cache": "1MiB", "trace_log": "/dev/null/log"}, "trace_log"),
        ({"host_cache": "1MiB", "version": "0.27.1"}, "needs vLLM 0.28 to .* this is 0.27.1"),
    ],
)
def test_bad_option_is_refused(start, settings, message):
    with pytest.raises(SetupError, match=f"^WarmturnConnector: .*{message}"):
        start("full", **settings)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("kv_transfer_config.kv_role", "kv_consumer", "kv_both"),
        ("cache_config.enable_prefix_caching", False, "--enable-prefix-caching"),
        ("cache_config.use_replayssm", True, "--use-replayssm"),
        ("parallel_config.pipeline_parallel_size", 2, "pipeline"),
        ("parallel_config.decode_context_parallel_size", 2, "context"),
        ("model_config.disable_cascade_attn", False, "--disable-cascade-attn"),
        ("weight_transfer_config", Bag(), "only host_cache"),
        ("load_config.load_format", "dummy", "Give weights_id"),
        ("model_config.model", "nobody/nothing", "Give weights_id"),
        ("model_config.model", "s3://bucket/model", "Give weights_id"),
    ],
)
def test_unsafe_setting_of_vllm_is_refused(start, tmp_path, path, value, message):
    def change(config):
        *owners, name = path.split(".")
        setattr(reduce(getattr, owners, config), name, value)

    with pytest.raises(SetupError, match=message):
        start("full", change=change, disk_dir=tmp_path)


def test_extensible_cache_is_taken_only_if_its_tensors_end_with_its_blocks(start):
    def extend(config):
        config.cache_config.enable_extensible_kv_cache = True
        config.cache_config.get_resolved_kv_cache_layout = lambda: layout

    layout = Bag(is_block_compact=True)
    start("full", "0.36.0", change=extend, host_cache="1MiB")
    layout = Bag(is_block_compact=False)
    with pytest.raises(SetupError, match="--no-enable-extensible-kv-cache"):
        start("full", "0.36.0", change=extend, host_cache="1MiB")


def test_newer_release_is_taken_with_a_warning(start, caplog):
    start("full", version="0.99.0", host_cache="1MiB")
    assert "this is 0.99.0" in caplog.text


@pytest.mark.parametrize(
    ("policy", "groups", "is_told_by_request", "reason"),
    [
        ("recompute", 3, True, None),
        ("recompute", 1, False, None),
        ("recompute", 3, False, "this release"),
        ("fail", 1, True, "kv_load_failure_policy"),
    ],
)
def test_records_are_verified_first_where_vllm_would_not_recompute(
    policy, groups, is_told_by_request, reason
):
    why = why_verify_first(policy, groups, is_told_by_request)
    assert why.startswith(reason) if reason else why is None


def test_remote_tier_can_be_named_in_the_environment(monkeypatch):
    monkeypatch.setenv("WARMTURN_REMOTE_CACHE", "redis://:secret@one")
    assert ConnectorOptions.read({}).remote_cache == "redis://:secret@one"
    assert ConnectorOptions.read({"remote_cache": "redis://two"}).remote_cache == "redis://two"


def test_ranks_share_the_sizes_and_no_folder(tmp_path):
    options = ConnectorOptions.read({"host_cache": "8GiB", "disk_dir": str(tmp_path)})
    shares = [options.of_rank(rank, 4, replica) for replica in range(2) for rank in range(4)]
    assert {(each.host_cache, each.disk_cache) for each in shares} == {(2 << 30, 10 << 28)}
    assert len({each.disk_dir for each in shares}) == 8
    assert options.of_rank(0, 1, 0).disk_dir == tmp_path


def test_groups_become_classes_and_hits_fall_where_all_their_blocks_end():
    groups = CacheGroups(mock.cache_config(mock.window(41, 8), mock.full(32), mock.recurrent(48)))
    assert [group.state_class for group in groups.all] == ["window", "full", "recurrent"]
    assert (groups.paging, groups.window) == (Paging(96, 8, 96), 41)


def managed(manager, **params):
    """A group as vLLM has them from 0.35."""
    config = Bag(manager_cls=type(manager, (), {}), params=Bag(**params))
    specs = {"layer": mock.spec("AttentionSpec", 16)}
    return Bag(kv_cache_groups=[Bag(manager_config=config, kv_cache_specs=specs, block_size=16)])


def test_kind_of_a_group_may_be_that_of_its_manager():
    (group,) = CacheGroups(managed("SlidingWindowManager", sliding_window=64)).all
    assert (group.state_class, group.window, group.block_tokens) == ("window", 64, 16)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            mock.cache_config(mock.full(), mock.spec("CrossAttentionSpec", 16)),
            r"group 1 \(CrossAttentionSpec\) is of a kind that warmturn does not know",
        ),
        (managed("ChunkedLocalAttentionManager"), "ChunkedLocalAttentionManager"),
        (mock.cache_config(mock.spec("FullAttentionSpec", 16, non_causal=True)), "from a prefix"),
        (mock.cache_config(mock.window(32), mock.window(64)), "windows must agree"),
        (mock.cache_config(), "keeps no state"),
    ],
)
def test_group_that_it_cannot_resume_is_refused(config, message):
    with pytest.raises(SetupError, match=message):
        CacheGroups(config)


def test_only_running_a_model_needs_a_newer_transformers_than_vllm_has():
    program = """
import importlib.metadata as metadata
version = metadata.version
metadata.version = lambda name: "5.9.0" if name == "transformers" else version(name)
from warmturn.integrations.vllm import memory, options, scheduler, worker
print("the connector loads")
from warmturn import LLM
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "the connector loads\n"
    assert "needs transformers 5.27 or later, and this is 5.9.0" in done.stderr
