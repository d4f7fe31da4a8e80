from uuid import uuid4

import pytest


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """A busy machine must not make a tiny model prefer recomputing."""
    monkeypatch.setattr("warmturn.offload.cost.ALLOWANCE_S", 30.0)


@pytest.fixture
def on_disk(make_rig, tmp_path):
    """Starts a server on the test's folder, ending the one before."""
    rigs = []

    def on_disk(family, **options):
        if rigs:
            rigs[-1].close()
        rigs.append(make_rig(family, **{"disk_dir": tmp_path / "disk"} | options))
        rigs[-1].settle()
        return rigs[-1]

    on_disk.folder = tmp_path / "disk/warmturn-records"
    return on_disk


@pytest.fixture
def assert_cold():
    """Runs the prompt again under a salt of its own, and compares."""

    def assert_cold(rig, ticket):
        cold = rig.run(ticket.prompt, len(ticket.reply), salt=uuid4().hex)
        assert cold.cached == 0
        if ticket.report["exact"]:
            assert ticket.output.scores == cold.output.scores
        else:
            first, expected = (each.output.scores[0].top[0][1] for each in (ticket, cold))
            assert first == pytest.approx(expected, abs=0.05)

    return assert_cold
