"""The script that counts the published configs that are accepted."""

from benchmarks.published_configs import ACCEPTED, verdict


def test_it_accepts_a_served_family(folder_of):
    assert verdict(folder_of("llama") / "config.json", unquantised=False) == ACCEPTED
