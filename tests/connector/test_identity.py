"""What tells one server's records from another's. docs/reference/records.md fixes the names."""

import json
from functools import reduce
from hashlib import blake2b
from types import SimpleNamespace as Bag

import numpy as np
import pytest
import torch
import xxhash

from tests.connector import mock_modules as mock
from tests.connector.mock_engine import Request
from warmturn.cache.keys import Paging
from warmturn.cache.layout import StateClass
from warmturn.integrations.vllm import fingerprint
from warmturn.integrations.vllm.groups import CacheGroups
from warmturn.integrations.vllm.keys import KeyFactory
from warmturn.offload.folder import SUBFOLDER

TENSOR = torch.zeros(4, 2, 16, dtype=torch.bfloat16)


def fingerprint_of(config, version="0.32.0", ranks=(0, 2), tensor=TENSOR, backend="a", spec=None):
    groups = CacheGroups(mock.cache_config(spec or mock.full()))
    tensors = dict.fromkeys(groups.all[0].specs, tensor)
    pages = fingerprint.describe_pages(config, groups, tensors, [backend])
    return fingerprint.make_fingerprint(
        version, fingerprint.describe_model(config, None), pages, *ranks
    )


@pytest.mark.parametrize(
    "other",
    [
        {"version": "0.32.1"},
        {"ranks": (1, 2)},
        {"ranks": (0, 4)},
        {"tensor": TENSOR.half()},
        {"tensor": TENSOR.view(4, 16, 2)},
        {"tensor": TENSOR.view(4, 16, 2).transpose(1, 2)},
        {"backend": "b"},
        {"spec": mock.full(32)},
        {"spec": mock.window()},
    ],
)
def test_fingerprint_covers_the_layout_and_the_rank(weights, other):
    assert fingerprint_of(mock.config(weights), **other) != fingerprint_of(mock.config(weights))


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("model_config.dtype", torch.float16),
        ("model_config.quantization", "fp8"),
        ("model_config.hf_config", Bag(to_dict=lambda: {"rope_theta": 1e6})),
        ("model_config.multimodal_config", Bag(mm_processor_kwargs={"max_pixels": 9})),
        ("cache_config.cache_dtype", "fp8"),
        ("speculative_config", Bag(method="eagle", model="draft")),
    ],
)
def test_fingerprint_covers_the_settings(weights, path, value):
    config, (*owners, name) = mock.config(weights), path.split(".")
    setattr(reduce(getattr, owners, config), name, value)
    assert fingerprint_of(config) != fingerprint_of(mock.config(weights))


def test_fingerprint_follows_the_weights_and_not_their_place_or_the_size_of_the_cache(weights):
    first, moved = fingerprint_of(mock.config(weights)), weights.rename(weights.with_name("moved"))
    assert fingerprint_of(mock.config(moved), tensor=TENSOR[:3]) == first
    (moved / "model.safetensors").write_bytes(b"Weights")
    assert fingerprint_of(mock.config(moved)) != first


def test_weights_id_stands_in_for_the_files():
    described = [fingerprint.describe_model(mock.config("s3://bucket"), name) for name in "aab"]
    assert described[0] == described[1] != described[2]


def digest(data, **options):
    return blake2b(data, digest_size=16, **options).digest()


def test_keys_are_as_the_format_says():
    image = Bag(identifier="cat", mm_position=Bag(offset=35, length=3))
    keys = KeyFactory(Paging(48, 16, 48)).keys_for(
        Request(range(48), cache_salt="tenant", mm_features=[image])
    )
    ids, media = np.arange(48, dtype="<i4"), digest(b'["cat", 3]')
    ids[35] = ~(int.from_bytes(media[:4], "big") >> 1)
    root = digest(b's["tenant", null]', person=b"warmturn salt")
    link = digest(root + ids[:32].tobytes())
    end = digest(link + ids[32:].tobytes() + media).hex()
    assert keys.address(StateClass.FULL, 48).name == f"f48-{root[:8].hex()}-{end}"
    assert keys.address(StateClass.WINDOW, 48).name == f"w48-{link[:8].hex()}-{end}"


def test_fingerprint_and_payload_are_as_the_format_says(start, tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint, "_device_name", lambda device: ["a device"])
    engine = start("full", disk_dir=tmp_path)
    request = engine.add(range(17), 2)
    engine.step_until(lambda: request.num_output_tokens)
    payload = b"".join(expected.tobytes() for _, expected in engine._contents(request, 0, 1, 16))
    engine.settle()
    model = {"weights": [xxhash.xxh3_128_hexdigest(b"weights")], "config": {"rope_theta": 1e4}}
    model |= {"dtype": "torch.bfloat16", "max_model_len": False}
    model |= dict.fromkeys(["quantization", "media", "draft"])
    layers = [[f"layer 0{each}", "torch.uint8", [64], [1], None, None] for each in "ab"]
    pages = {"groups": [["full", 16, None, layers]], "cache_dtype": "auto", "backends": []}
    pages |= {"device": ["a device"], "layouts": {}}
    text = json.dumps(["vllm", "0.32.0", model, pages, 0, 1], sort_keys=True)
    (file,) = (tmp_path / SUBFOLDER).glob("*-f16-*")
    assert file.read_bytes()[32:48] == digest(text.encode())
    assert file.read_bytes()[96:] == b"vllm".ljust(32, b"\0") + payload
