"""Records that are in memory are copied straight into their pages, a slice at a time."""

import numpy as np
import pytest

from tests.support.rig import tokens
from warmturn.kernels import streaming


@pytest.mark.parametrize("tier", ["host", "disk"])
@pytest.mark.parametrize("damaged_at", [None, 20, 128, 5000, -1])
def test_every_slice_is_loaded_and_checked(tier, damaged_at, on_disk, monkeypatch):
    monkeypatch.setattr("warmturn.offload.in_place.SLICE_BYTES", 1000)
    rig = on_disk("all_three", host_cache="24MiB" if tier == "host" else None)
    first = rig.run(tokens(90))
    expected = rig.run(first.history)
    backend, copied_twice = rig.tier(tier).backend, []
    if damaged_at is not None and tier == "host":
        next(data for name, data in backend._records.items() if "r97-" in name)[damaged_at] ^= 1
    elif damaged_at is not None:
        np.memmap(next(on_disk.folder.glob("*-r97-*")))[damaged_at] ^= 1
    read = backend.read
    backend.read = lambda sizes: copied_twice.extend(sizes) or read(sizes)
    rig.engine.reset_cache()
    second = rig.run(first.history)
    assert second.output.scores == expected.output.scores
    assert rig.tier(tier).faults["damaged"] == (damaged_at is not None)
    if damaged_at is None:
        assert second.report["reused"] == {tier: 97}
    if damaged_at is None and tier == "host":  # Only some file systems can read without waiting.
        assert {name.split("-")[0] for name in copied_twice} == {"f97", "w97"}


@pytest.mark.parametrize("is_native", [True, False])
def test_a_streamed_copy_fills_its_pieces_and_nothing_else(is_native, monkeypatch):
    if not is_native:
        monkeypatch.setattr(streaming, "_native", lambda: None)
    rng = np.random.default_rng(0)
    for _ in range(200):
        a, b, c, d = np.cumsum(rng.integers(1, 700, 4))
        source = rng.integers(1, 256, b - a + d - c, np.uint8)
        found, expected = np.zeros((2, d + 100), np.uint8)
        streaming.stream_into([found[c:d], found[a:b]], source)
        expected[np.r_[c:d, a:b]] = source
        assert np.array_equal(found, expected)
    with pytest.raises(ValueError, match="does not match"):
        streaming.stream_into([found], source)
