"""Faults of the disk tier. Each must become a recompute, a log line and a counter."""

import errno
import os
import resource
import shutil
import stat
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from tests.support import models
from tests.support.rig import tokens
from tests.support.stores import Gate
from warmturn import SetupError

FIXTURE = Path(__file__).with_name("format-1")


def flip(file, other, at=-1):
    data = bytearray(file.read_bytes())
    data[at] ^= 1
    file.write_bytes(data)


DAMAGE = {
    "flipped bit": flip,
    "flipped header": lambda file, other: flip(file, other, 70),
    "truncated": lambda file, other: os.truncate(file, file.stat().st_size - 1),
    "empty": lambda file, other: os.truncate(file, 0),
    "too long": lambda file, other: file.write_bytes(file.read_bytes() + b"\0"),
    "swapped": lambda file, other: shutil.copy(other, file),
    "newer format": lambda file, other: file.write_bytes(b"WARMTURN\2" + file.read_bytes()[9:]),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(
    ("record", "other"), [("f160", "f192"), ("w288", "f288"), ("r307", "r299")]
)
def test_damaged_record(on_disk, damage, record, other, caplog, assert_cold):
    first = on_disk("all_three").run(tokens(300))
    DAMAGE[damage](*(next(on_disk.folder.glob(f"*-{each}-*")) for each in (record, other)))
    rig = on_disk("all_three")
    second = rig.run(first.history)
    lost = 8 if record == "r307" else 307
    assert second.report["computed"] == {"load_failed": lost, "new": 1}
    assert rig.tier("disk").faults["damaged"] == 1
    assert ("version 2" if damage == "newer format" else record) in caplog.text
    assert_cold(rig, second)
    assert on_disk("all_three").run(second.history).cached == len(second.history) - 1


def test_pages_before_a_damaged_one_still_serve(on_disk):
    first = on_disk("llama").run(tokens(300))
    flip(next(on_disk.folder.glob("*-f160-*")), None)
    report = on_disk("llama").run(first.history).report
    assert (report["reused"], report["computed"]) == ({"disk": 128}, {"load_failed": 179, "new": 1})


def test_folder_emptied_under_a_running_server(on_disk, assert_cold):
    rig = on_disk("all_three")
    first = rig.run(tokens(300))
    rig.engine.reset_cache()
    shutil.rmtree(on_disk.folder)
    second = rig.run(first.history)
    assert second.report["computed"]["load_failed"] == 307
    assert_cold(rig, second)
    third = rig.run(second.history)
    assert on_disk("all_three").run(third.history).cached == len(third.history) - 1


def test_file_system_smaller_than_the_tier(on_disk, monkeypatch):
    def statvfs(path):
        used_bytes = sum(file.stat().st_size for file in on_disk.folder.iterdir())
        return SimpleNamespace(f_flag=0, f_frsize=1, f_bavail=500_000 - used_bytes)

    monkeypatch.setattr(os, "statvfs", statvfs)
    rig = on_disk("llama")
    for seed in range(8):
        last = rig.run(tokens(300, seed))
        assert statvfs(None).f_bavail > 0
    rig.run(tokens(2000))
    assert (rig.tier("disk").faults["dropped"], rig.tier("disk").faults["write"]) == (1, 0)
    assert on_disk("llama").run(last.history).cached == 307


def test_unfinished_file_that_could_not_be_deleted_at_first(on_disk, monkeypatch):
    on_disk("llama").run(tokens(300))
    next(on_disk.folder.iterdir()).with_suffix(".part").write_text("cut off")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", Mock(side_effect=OSError(errno.EROFS, "read-only")))
        rig = on_disk("llama", disk_cache="300KiB")
    rig.run(tokens(400))
    assert not list(on_disk.folder.glob("*.part"))


def test_disk_that_hangs(on_disk, monkeypatch, assert_cold):
    monkeypatch.setattr("warmturn.offload.manager._TIMEOUT_S", 0.01)
    first = on_disk("llama").run(tokens(100))
    rig = on_disk("llama")
    gate = Gate(rig.tier("disk").backend, "read")
    second = rig.run(first.history)
    gate.open()
    assert (second.report["computed"]["load_failed"], rig.tier("disk").faults["late"]) == (107, 1)
    assert_cold(rig, second)


def test_full_disk_and_its_recovery(on_disk, caplog):
    rig, limits = on_disk("llama"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        first = rig.run(tokens(300))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert rig.tier("disk").faults["write"]
    assert "too large" in caplog.text
    assert not list(on_disk.folder.iterdir())
    second = rig.run(first.history)
    assert on_disk("llama").run(second.history).cached == 315


def test_read_only_disk_still_serves_what_it_has(on_disk, monkeypatch):
    first, real_open = on_disk("llama").run(tokens(300)), os.open

    def read_only(path, flags, *arguments, **options):
        if flags & os.O_CREAT:
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return real_open(path, flags, *arguments, **options)

    monkeypatch.setattr(os, "open", read_only)
    rig = on_disk("llama")
    assert rig.run(first.history + tokens(50)).cached == 307
    assert rig.tier("disk").faults["write"]


@pytest.mark.parametrize("change", ["weights", "config", "dtype"])
def test_another_model_under_the_same_name(on_disk, tmp_path, change, caplog):
    model, folder = models.make_model("llama").bfloat16(), tmp_path / "model"
    first = on_disk(models.save(model, folder)).run(tokens(100))
    before = sorted(on_disk.folder.iterdir())
    if change == "weights":
        with torch.no_grad():
            model.model.layers[1].mlp.up_proj.weight[5, 5] += 1
    model.config.rms_norm_eps *= 2 if change == "config" else 1
    rig = on_disk(
        models.save(model, folder), kv_cache_dtype="float32" if change == "dtype" else "auto"
    )
    assert rig.run(first.history).cached == 0
    assert rig.tier("disk").faults["other_model"] == len(before)
    assert "other weights" in caplog.text
    if change == "weights":  # nor do they pass under the new model's names
        for file in before:
            for ours in on_disk.folder.glob(f"*{file.name[16:]}"):
                ours.write_bytes(file.read_bytes())
        assert on_disk(folder).run(first.history).cached == 0


def test_state_of_other_kernels_is_reused_if_asked_and_marks_all_that_follows(on_disk, assert_cold):
    first = on_disk("all_three", kernels="reference").run(tokens(100))
    rig = on_disk("all_three", kernels="native", reuse_inexact=True)
    second = rig.run(first.history + tokens(200))
    third = rig.run(second.history)
    assert [(t.cached, t.report["exact"]) for t in (second, third)] == [(107, False), (315, False)]
    assert b"mixed" in next(on_disk.folder.glob("*-r315-*")).read_bytes()[:128]
    assert_cold(rig, third)
    assert rig.run(rig.run(tokens(50)).history).report["exact"]


def test_folder_is_private_and_others_files_are_left_alone(on_disk):
    on_disk("llama").run(tokens(300))
    record = next(on_disk.folder.iterdir())
    assert (stat.S_IMODE(on_disk.folder.stat().st_mode), stat.S_IMODE(record.stat().st_mode)) == (
        0o700,
        0o600,
    )
    theirs = [
        on_disk.folder.parent / record.name,
        on_disk.folder / "notes.part",
        record.with_suffix(".bak"),
    ]
    for file in theirs:
        file.write_text("mine")
    (link := on_disk.folder / ("0" * 16 + record.name[16:])).symlink_to(theirs[0])
    (unfinished := record.with_suffix(".part")).write_text("cut off")
    rig = on_disk("llama", disk_cache="100KiB")
    rig.run(tokens(90))
    rig.engine.reset_cache(every_tier=True)
    rig.settle()
    assert all(file.read_text() == "mine" for file in [*theirs, link])
    assert not unfinished.exists()


def test_second_server_on_a_folder_is_refused(on_disk, make_rig):
    on_disk("llama")
    with pytest.raises(SetupError, match="in use by another"):
        make_rig("llama", disk_dir=on_disk.folder.parent)


def test_earlier_runs_make_room_oldest_conversation_first(on_disk):
    rig, tickets = on_disk("llama"), []
    for seed in range(3):
        before = set(on_disk.folder.iterdir())
        tickets.append(rig.run(tokens(64) + tokens(250, seed)))
        for file in set(on_disk.folder.iterdir()) - before:
            os.utime(file, (seed, seed))
    size_bytes = sum(-(-file.stat().st_size // 4096) * 4096 for file in on_disk.folder.iterdir())
    rig = on_disk("llama", disk_cache=size_bytes)
    rig.run(tokens(150))
    assert sum(file.stat().st_size for file in on_disk.folder.iterdir()) <= size_bytes
    left = [
        rig.cache.match(rig.submit(t.history).job.choices[0].sequence).position for t in tickets
    ]
    assert 64 <= left[0] < left[1] == left[2] == 321


def test_records_hold_nothing_that_was_left_in_their_pages(on_disk):
    on_disk("all_three").run(tokens(45))
    assert not any(b"\xff" * 8 in file.read_bytes() for file in on_disk.folder.iterdir())


def test_store_of_format_1_opens(on_disk, assert_cold):
    """Never make this fixture again: every release must read it as it is."""
    shutil.copytree(FIXTURE / "warmturn-records", on_disk.folder)
    rig = on_disk(FIXTURE / "model", reuse_inexact=True)  # AVX2 kernels wrote it
    for salt in (None, "sält"):
        ticket = rig.run([3 + i * 7 % 250 for i in range(80)], salt=salt)
        assert ticket.report["reused"] == {"disk": 70}
        assert all(ticket.report["moved_bytes"].values())
        assert_cold(rig, ticket)


@pytest.mark.parametrize("dtype", ["int8", "fp8"])
def test_store_of_format_1_with_quantised_kv_opens(dtype, on_disk, assert_cold):
    """Never make this fixture again. It has the records of both dtypes, which must not mix."""
    shutil.copytree(FIXTURE.with_name("format-1-quantised"), on_disk.folder)
    rig = on_disk(FIXTURE / "model", kv_cache_dtype=dtype, reuse_inexact=True)
    ticket = rig.run([3 + i * 7 % 250 for i in range(50)])
    assert ticket.report["reused"] == {"disk": 40}
    assert_cold(rig, ticket)


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_store_of_format_1_with_sparse_attention_opens(dtype, on_disk, assert_cold):
    """Never make this fixture again. It ends inside a compressed group."""
    fixture = FIXTURE.with_name("format-1-parts")
    shutil.copytree(fixture / "warmturn-records", on_disk.folder)
    rig = on_disk(fixture / "model", kv_cache_dtype=dtype, reuse_inexact=True)
    ticket = rig.run([3 + i * 7 % 250 for i in range(60)])
    assert ticket.report["reused"] == {"disk": 41}
    assert_cold(rig, ticket)


@pytest.mark.parametrize("is_ours", [True, False])
def test_store_of_format_1_needs_no_option_on_its_own_numerics(is_ours, on_disk, monkeypatch):
    numerics_id = "native-1-avx2" if is_ours else "native-1-other"
    monkeypatch.setattr("warmturn.kernels.library.Library.numerics_id", numerics_id)
    shutil.copytree(FIXTURE / "warmturn-records", on_disk.folder)
    report = on_disk(FIXTURE / "model").run([3 + i * 7 % 250 for i in range(80)]).report
    if is_ours:
        assert (report["reused"], report["computed"]) == ({"disk": 70}, {"new": 10})
    else:
        assert (report["reused"], report["computed"]) == ({}, {"other_numerics": 70, "new": 10})
