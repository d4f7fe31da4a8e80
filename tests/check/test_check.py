"""`warmturn check` passes sound models, and catches faults that are planted on purpose."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from tests.support import models
from tests.support.gguf_files import write_llama
from tests.support.quantisers import save_quantised
from warmturn.chat import call_parsers
from warmturn.chat.scanner import MalformedError
from warmturn.check import parity
from warmturn.check.driver import Driver
from warmturn.check.loss import check_loss, score_text
from warmturn.check.run import run_checks
from warmturn.cli import app
from warmturn.engine import startup
from warmturn.engine.model_runner import ModelRunner
from warmturn.engine.options import EngineOptions
from warmturn.kernels.builtin import NativeBackend
from warmturn.model.source import Source
from warmturn.offload.manager import OffloadManager

SMALL = {"device_cache": "64MiB", "threads": 1}
ROWS = ["loss", "transformers", "hit", "fork", "restore", "batch", "tool call", "speed"]


def check(folder, **options):
    return run_checks(str(folder), EngineOptions(**SMALL | options))


def skipped(report):
    return {each.name: each.detail for each in report.findings if each.status == "skipped"}


def command(folder, *options):
    arguments = ["check", str(folder), "--device-cache", "64MiB", "--threads", "1", *options]
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def nudge_logits(monkeypatch, is_affected):
    """Changes the last bits of a step's log-probabilities."""
    submit = ModelRunner.submit

    def faulty(runner, chunks, inputs):
        submit(runner, chunks, inputs)
        if is_affected(chunks):
            totals = runner._submitted[-1][2]()._log_totals
            totals[:] = np.nextafter(totals, np.float32("inf"))

    monkeypatch.setattr(ModelRunner, "submit", faulty)


@pytest.mark.parametrize("family", models.FAMILIES_MOSTLY_SLOW)
def test_sound_model_passes(folder_of, family):
    report = check(folder_of(family))
    assert [each.name for each in report.findings] == ROWS
    assert not report.faults, report.to_markdown()
    # Transformers has no mask for a stack with all three classes of state, and no Kimi-K3.
    has_no_oracle = family in ("all_three", "kimi_k3")
    assert list(skipped(report)) == ["loss", *["transformers"] * has_no_oracle]


@pytest.mark.parametrize(
    "options",
    [
        {"quantization": "int4"},
        {"kernels": "reference", "max_model_len": 128},
        {"speculative_config": {"method": "ngram"}, "max_num_batched_tokens": 50},
    ],
    ids=lambda options: next(iter(options)),
)
def test_sound_model_passes_with_other_options(folder_of, options):
    report = check(folder_of("llama"), **options)
    assert not report.faults, report.to_markdown()
    assert not skipped(report).keys() & {"hit", "fork", "restore", "batch", "transformers"}


@pytest.mark.parametrize("name", ["glm4moe", "deepseekv3", "lfm2_2_5", "mistral_medium_3_5"])
def test_tool_call_passes_through_a_published_template(folder_of, template_of, name):
    report = check(folder_of("llama"), chat_template=template_of(name))
    assert not report.faults, report.to_markdown()
    assert "tool call" not in skipped(report)


def test_gguf_file_passes(tmp_path):
    report = check(write_llama(tmp_path / "model.gguf", lambda _: "Q4_K"))
    assert not report.faults, report.to_markdown()
    assert "safetensors" in skipped(report)["transformers"]


@pytest.mark.parametrize("name", ["fp8", "w4a16", "nvfp4", "modelopt fp8", "gptq"])
def test_quantised_checkpoint_passes(tmp_path, name):
    shape = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 32}
    quantised, _ = save_quantised(models.make_model("qwen2", **shape), name, tmp_path)
    config = json.loads((quantised / "config.json").read_text())
    config["quantization_config"]["ignore"] = ["lm_head"]  # as published checkpoints say
    (quantised / "config.json").write_text(json.dumps(config))
    report = check(quantised, max_model_len=128)
    assert not report.faults, report.to_markdown()
    assert name in ("modelopt fp8", "gptq") or "transformers" not in skipped(report)


def test_command_prints_no_secrets_and_leaves_the_users_stores_alone(folder_of, tmp_path):
    done = command(
        folder_of("llama"),
        *("--max-num-seqs", "3", "--api-key", "secret", "--disk-dir", str(tmp_path / "secret")),
        *("--remote-cache", f"redis://:secret@/{tmp_path}", "--trace-log", str(tmp_path / "log")),
        *("--chat-template", "{# secret #}" + models.CHATML),
    )
    assert done.exit_code == 0
    assert "--max-num-seqs 3" in done.stdout
    assert "| restore      | ok " in done.stdout
    assert "secret" not in done.output
    assert not list(tmp_path.iterdir())


def test_result_that_depends_on_the_batch_is_caught(folder_of, monkeypatch):
    nudge_logits(monkeypatch, lambda chunks: len(chunks) > 1)
    done = command(folder_of("llama"), "--json")
    report = json.loads(done.stdout)
    assert (done.exit_code, report["ok"]) == (1, False)
    assert [each["name"] for each in report["checks"] if each["status"] == "fault"] == ["batch"]


def test_result_that_depends_on_the_resume_point_is_caught(folder_of, monkeypatch):
    def resumes(chunks):
        return len(chunks) == 1 and chunks[0].position and len(chunks[0].tokens) > 1

    nudge_logits(monkeypatch, resumes)
    assert check(folder_of("llama")).faults == ["hit", "fork"]


def test_damaged_file_on_disk_is_caught(folder_of, monkeypatch):
    offload = Driver.offload_everything

    def offload_and_damage(driver):
        offload(driver)
        for path in Path(driver.loaded.options.disk_dir).glob("warmturn-records/*"):
            path.write_bytes(path.read_bytes()[:-64] + bytes(64))

    monkeypatch.setattr(Driver, "offload_everything", offload_and_damage)
    assert check(folder_of("llama")).faults == ["restore"]


def test_state_that_is_damaged_after_its_restore_is_caught(folder_of, monkeypatch):
    start = NativeBackend.start
    load = OffloadManager.load
    pools = []
    loads = []

    def note_pool(backend, program, pool, *rest):
        pools.append(pool)
        return start(backend, program, pool, *rest)

    def note_load(*arguments, **more):
        loads.append(True)
        return load(*arguments, **more)

    def damage(chunks):
        if loads:
            loads.clear()
            pools[0][int(chunks[0].tables.full[0, 0])].zero_()

    submit = ModelRunner.submit
    monkeypatch.setattr(NativeBackend, "start", note_pool)
    monkeypatch.setattr(OffloadManager, "load", note_load)
    monkeypatch.setattr(ModelRunner, "submit", lambda r, c, i: damage(c) or submit(r, c, i))
    assert check(folder_of("llama")).faults == ["restore"]


def test_wrong_rope_is_caught(folder_of, monkeypatch):
    read_config = startup.read_config
    other = folder_of("llama", rope_theta=20_000.0)
    monkeypatch.setattr(startup, "read_config", lambda _, *rest: read_config(other, *rest))
    assert check(folder_of("llama")).faults == ["transformers"]


def test_call_that_cannot_be_read_is_caught(folder_of, monkeypatch):
    def refuse(*_):
        raise MalformedError

    monkeypatch.setattr(call_parsers, "json_arguments", refuse)
    assert check(folder_of("llama")).faults == ["tool call"]


def test_logits_that_are_not_finite_are_reported(tmp_path):
    model = models.make_model("llama")
    model.model.norm.weight.data.fill_(float("nan"))
    report = check(models.save(model, tmp_path))
    assert "loss" in report.faults
    assert "not finite" in report.to_markdown()


def test_comparison_is_skipped_if_it_would_not_fit(folder_of, monkeypatch):
    monkeypatch.setattr(parity, "_MEMORY_MARGIN", 1e12)
    assert "is free" in skipped(check(folder_of("llama")))["transformers"]


def swap_gate_and_up(tensors):
    for gate in [name for name in tensors if "gate_proj" in name]:
        up = gate.replace("gate_proj", "up_proj")
        tensors[gate], tensors[up] = tensors[up], tensors[gate]


def scale_the_values(tensors):
    for name in [name for name in tensors if "v_proj" in name]:
        tensors[name] = 4 * tensors[name]


@pytest.mark.slow
@pytest.mark.parametrize("plant", [None, swap_gate_and_up, scale_the_values])
def test_loss_exposes_damaged_weights_of_a_trained_model(tmp_path, plant):
    source = Source(models.SMOLLM2)
    (weights,) = source.weight_files()
    folder = source.folder
    if plant:
        folder = shutil.copytree(folder, tmp_path / "model", ignore=lambda *_: [weights.name])
        tensors = load_file(weights)
        plant(tensors)
        save_file(tensors, folder / weights.name)
    options = EngineOptions(**SMALL, max_model_len=128)
    with closing(startup.load(str(folder), options)) as loaded, closing(Driver(loaded)) as driver:
        finding = check_loss(driver, score_text(driver))
    assert finding.status == ("fault" if plant else "ok"), finding


def test_no_store_is_pending_when_its_folder_is_removed(folder_of, monkeypatch):
    pending = []
    close = OffloadManager.close

    def note_and_close(offload):
        pending.append(offload.pending_writes)
        close(offload)

    monkeypatch.setattr(OffloadManager, "close", note_and_close)
    check(folder_of("llama"))
    assert pending == [0]
