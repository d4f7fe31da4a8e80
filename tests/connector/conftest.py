import pytest

from tests.connector import mock_modules as mock
from tests.connector.mock_engine import Engine

MODELS = {
    "full": (mock.full(),),
    "window": (mock.window(), mock.window(), mock.full()),
    "recurrent": (mock.recurrent(), mock.recurrent(), mock.full()),
    "all_three": (mock.full(32), mock.window(41, block=8), mock.recurrent(32)),
    "only_window": (mock.window(),),
    "only_recurrent": (mock.recurrent(),),
}


@pytest.fixture
def weights(tmp_path):
    (folder := tmp_path / "model").mkdir()
    (folder / "model.safetensors").write_bytes(b"weights")
    return folder


@pytest.fixture
def start(monkeypatch, weights):
    """Takes a model's name, and the connector's options. It ends the last engine first."""
    engines = []
    monkeypatch.setattr(
        "warmturn.offload.cost.ALLOWANCE_S", 30.0
    )  # there is no model, so prefill costs next to nothing

    def start(
        model, version="0.32.0", blocks=200, change=lambda config: None, match_unit=None, **settings
    ):
        if engines:
            engines.pop().close()
        settings = {k: str(v) if hasattr(v, "parent") else v for k, v in settings.items()}
        change(config := mock.config(weights, **settings))
        config.cache_config.prefix_match_unit = match_unit
        cache_config = mock.cache_config(*MODELS[model], blocks=blocks, match_unit=match_unit)
        engines.append(Engine(mock.install(monkeypatch, version), config, cache_config))
        return engines[0]

    yield start
    for engine in engines:
        engine.close()
