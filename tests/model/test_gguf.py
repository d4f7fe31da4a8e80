"""GGUF files: their types, shards, faults and repositories. The `gguf` package is the oracle."""

import hashlib
import json
import random
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import gguf
import huggingface_hub
import numpy as np
import pytest
import torch

from tests.support import trees
from tests.support.gguf_files import TOKENS, dequantised, write_llama
from tests.support.rig import tokens
from warmturn import LLM, SetupError
from warmturn.chat.tokenizer import Tokenizer
from warmturn.kernels import builtin
from warmturn.kernels.library import libraries
from warmturn.model.checkpoint import open_source
from warmturn.model.fingerprint import fingerprint
from warmturn.model.gguf.blocks import BLOCK_TYPES
from warmturn.model.gguf.header import GgufFile, read_header
from warmturn.model.gguf.tensors import as_stored
from warmturn.model.gguf.tokenizer import tokenizer_files
from warmturn.model.source import tokenizer_folder

PROMPT = tokens(40)


def mixed(name):
    """As in Q4_K_M, V is in another type than the Q and K that it is multiplied with."""
    return "Q6_K" if name.endswith(("attn_v", "embd", "down")) else "Q4_K"


def logprobs(make_rig, path, **options):
    rig = make_rig(path, **{"kv_cache_dtype": "float32"} | options)
    ticket = rig.run(PROMPT, max_tokens=0, score_prompt=True)
    return np.array([score.logprob for score in ticket.output.prompt_scores])


@pytest.mark.parametrize("kind", [*BLOCK_TYPES, "F16", "BF16", "F32"])
def test_each_type_is_held_exactly_and_runs_on_each_build(kind, tmp_path, make_rig, monkeypatch):
    path = write_llama(tmp_path / "m.gguf", lambda _: kind)
    infos = read_header(GgufFile("m", path.stat().st_size, lambda: path.open("rb")))[1]
    for info, tensor in zip(infos, gguf.GGUFReader(path).tensors, strict=True):
        expected = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        assert torch.equal(as_stored(info).read().float(), expected)
    expected = logprobs(make_rig, dequantised(path, tmp_path / "f32.gguf"))
    assert expected.std() > 0.1
    assert abs(logprobs(make_rig, path, kernels="reference") - expected).max() < 1e-3
    if block_type := BLOCK_TYPES.get(kind):
        weights, size_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
        assert block_type.coding.bits_per_weight < 1.1 * 8 * size_bytes / weights
        assert np.median(abs(logprobs(make_rig, path, kernels="native") - expected)) < 0.03
        # With two bytes for each activation, too little is lost to hide a fault.
        precise = block_type._replace(coding=replace(block_type.coding, terms=2))
        monkeypatch.setitem(BLOCK_TYPES, kind, precise)
    for library in libraries():
        monkeypatch.setattr(builtin, "libraries", lambda own=library: [own])
        whole, in_pieces = (
            logprobs(make_rig, path, kernels="native", max_num_batched_tokens=rows)
            for rows in (512, 1)
        )
        assert abs(whole - expected).max() < 2e-3
        assert (whole == in_pieces).all()


def test_hits_are_bit_identical(tmp_path, make_rig):
    path, rng = (
        write_llama(tmp_path / "m.gguf", mixed, {"llama.context_length": 4096}),
        random.Random(0),
    )
    cold = make_rig(path, kernels="native", enable_prefix_caching=False)
    rig = make_rig(path, kernels="native", **trees.random_options(rng, cold.pool.geometry))
    trees.assert_same_as_cold(trees.grow_tree(rig, rng), cold)


def test_it_chats_with_its_own_template_and_resumes_after_a_restart(tmp_path):
    path, replies = write_llama(tmp_path / "m.gguf", mixed), []
    for _ in range(2):
        with LLM(path, device_cache="8MiB", disk_dir=tmp_path / "disk") as llm:
            messages = [{"role": "user", "content": "Hello there. " * 9}]
            replies.append(llm.chat(messages, max_tokens=5, temperature=0))
    assert replies[0].prompt_token_ids[0] == 1
    assert replies[1].cached_tokens > 100
    assert replies[0].logprobs == replies[1].logprobs


def test_shards_give_the_same_as_one_file(tmp_path, make_rig):
    whole = write_llama(tmp_path / "whole.gguf", mixed)
    write_llama(tmp_path / "m.gguf", mixed, split_max_tensors=8)
    first, second, third = sorted(tmp_path.glob("m-*"))
    assert (logprobs(make_rig, second) == logprobs(make_rig, whole)).all()
    third.unlink()
    with pytest.raises(SetupError, match=f"{third.name} is missing"):
        LLM(first)
    with pytest.raises(SetupError, match="one of 3 shards"):
        LLM(first.rename(tmp_path / "renamed.gguf"))


def test_a_file_without_its_ending_is_known_by_its_first_bytes(tmp_path):
    folder = tokenizer_folder(str(write_llama(tmp_path / "sha256-0123", mixed)))
    assert Tokenizer(folder).encode("<|im_end|>") == [2]


@pytest.mark.parametrize(
    ("specials", "ends"),
    [
        (["<pad>", "<end_of_turn>", "<eos>"], [1, 2]),
        (["<|end|>", "</s>", "<|endoftext|>"], [0, 2]),
        (["<|end|>", "<|call|>", "<|return|>"], [1, 2]),
    ],
)
def test_a_turn_ends_at_tokens_that_the_file_does_not_name(specials, ends, tmp_path):
    vocabulary = {"tokenizer.ggml.tokens": specials + TOKENS[3:]}
    folder = open_source(str(write_llama(tmp_path / "m.gguf", lambda _: "F16", vocabulary))).folder
    assert json.loads((folder / "generation_config.json").read_text())["eos_token_id"] == ends


def tokenizer_of(architecture, **own):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in own.items()}
    return Tokenizer(tokenizer_files(metadata | {"general.architecture": architecture}))


def test_smollm3_takes_a_whole_word_that_no_merge_reaches():
    tokenizer = tokenizer_of("smollm3", model="gpt2", pre="smaug-bpe", tokens=["a", "b", "ab"])
    assert tokenizer.encode("ab") == [2]


def test_phi3_drops_the_line_break_after_a_role():
    own = {"tokens": ["<|user|>", "\n", "a", "\N{LOWER ONE EIGHTH BLOCK}"], "scores": [0.0] * 4}
    own |= {"model": "llama", "token_type": [3, 1, 1, 1]}
    assert tokenizer_of("phi3", **own).encode("<|user|>\na") == [0, 3, 2]
    assert tokenizer_of("llama", **own).encode("<|user|>\na") == [0, 3, 1, 2]


def test_the_config_that_stored_state_depends_on(tmp_path):
    """It is part of the fingerprint. If it changes, what users have stored is no longer found."""
    folder = open_source(str(write_llama(tmp_path / "m.gguf", mixed))).folder
    assert fingerprint(folder, [], "bfloat16").hex() == "92607db9bcd27269806d8786e4df29d9"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-5000], "truncated, and lacks its last"),
        (lambda data: data[:900], "truncated or damaged within its header"),
        (lambda data: b"", "truncated"),
        (lambda data: b"<html>" + data, "is not GGUF"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda data: data[:4] + b"\0\0\0\3" + data[8:], "little-endian"),
        (lambda data: data[:8] + b"\xff" * 8 + data[16:], "damaged"),
        (lambda data: data.replace(b"blk.1.ffn_up", b"blk.1.ffn_xy"), "lack layers.1.mlp.up_proj"),
    ],
)
def test_a_damaged_file_gets_one_line(damage, message, tmp_path):
    path = write_llama(tmp_path / "m.gguf", mixed)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(SetupError, match=message) as caught:
        LLM(path, device_cache="8MiB")
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"type_of": lambda _: "IQ2_XXS"}, "token_embd.weight in the type IQ2_XXS"),
        ({"architecture": "bert"}, "architecture 'bert'"),
        *(
            ({"architecture": name}, f"architecture '{name}' is not supported")
            for name in ("glm-dsa", "deepseek32", "deepseek4", "kimi-k3")
        ),
        ({"metadata": {"general.type": "adapter"}}, "general.type is 'adapter'"),
        ({"metadata": {"tokenizer.ggml.pre": "unheard"}}, "pre-tokenizer 'unheard'"),
        ({"metadata": {"tokenizer.ggml.tokens": None}}, "tokenizer in .* is not valid"),
        ({"metadata": {"llama.context_length": None}}, "lacks llama.context_length"),
        ({"metadata": {"llama.block_count": "two"}}, "does not fit its tensors"),
        ({"metadata": {"llama.rope.dimension_count": 32}}, "dimension_count=32"),
    ],
)
def test_what_is_not_served_is_refused_by_name(options, message, tmp_path):
    path = write_llama(tmp_path / "m.gguf", **{"type_of": mixed} | options)
    with pytest.raises(SetupError, match=message):
        LLM(path)


def test_a_folder_of_gguf_files_says_how_to_name_one(tmp_path):
    with pytest.raises(SetupError, match=f"name one of them, as in {tmp_path}/m.gguf"):
        LLM(write_llama(tmp_path / "m.gguf", mixed).parent)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The real client, against a local hub. Each folder in `root` is a branch of `some/model`."""
    root, downloads, in_summary = tmp_path / "hub", [], {}

    def commit_of(branch):
        return hashlib.sha1(branch.name.encode()).hexdigest()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            rest = unquote(urlsplit(self.path).path).partition("/some/model")[2].split("/")[1:]
            kind, revision, *names = rest or ("revision", "main")
            branch = next((b for b in root.iterdir() if revision in (b.name, commit_of(b))), None)
            if not branch:
                return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
            files = {f.relative_to(branch).as_posix(): f for f in branch.rglob("*.*")}
            if kind == "resolve":
                return self.send_file(files["/".join(names)], commit_of(branch))
            listing = [
                {"type": "file", "path": n, "rfilename": n, "size": f.stat().st_size, "oid": "0"}
                for n, f in files.items()
            ]
            info = {"id": "some/model", "sha": commit_of(branch), "siblings": listing} | in_summary
            return self.reply(200, json.dumps(listing if kind == "tree" else info).encode(), {})

        do_HEAD = do_GET

        def send_file(self, path, commit):
            data = path.read_bytes()
            headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha1(data).hexdigest()}
            if span := self.headers["Range"]:
                start, end = map(int, span.removeprefix("bytes=").split("-"))
                return self.reply(206, data[start : end + 1], headers)
            downloads.extend([path.name] * (self.command == "GET"))
            return self.reply(200, data, headers)

        def reply(self, status, body, headers):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        monkeypatch.setattr(constants, "ENDPOINT", url)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        (root / "main").mkdir(parents=True)
        yield SimpleNamespace(
            root=root, main=root / "main", downloads=downloads, in_summary=in_summary
        )
        server.shutdown()


def first_logprob(model, **options):
    with LLM(model, device_cache="8MiB", **options) as llm:
        return llm.complete(PROMPT, max_tokens=1, temperature=0).logprobs


def test_repo_and_quant_fetches_only_those_shards_and_then_works_offline(hub, monkeypatch):
    (hub.main / "Q4_K_M").mkdir()
    write_llama(hub.main / "Q4_K_M/m-Q4_K_M.gguf", mixed, split_max_tensors=12)
    for name in ("m-Q8_0", "m-UD-Q8_0", "mmproj-Q4_K_M"):
        write_llama(hub.main / f"{name}.gguf", lambda _: "Q8_0")
    expected = first_logprob(next(hub.main.glob("Q4_K_M/*")))
    assert first_logprob("some/model:q4_k_m") == expected
    assert sorted(hub.downloads) == sorted(each.name for each in hub.main.glob("Q4_K_M/*"))
    assert first_logprob("some/model:Q8_0") != expected
    assert hub.downloads[-1] == "m-Q8_0.gguf"
    with pytest.raises(SetupError, match=r"one GGUF file for Q2_K; it has: .*m-Q8_0"):
        LLM("some/model:Q2_K")
    with pytest.raises(SetupError, match="name one of them, as in some/model:"):
        LLM("some/model")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert first_logprob("some/model:Q4_K_M") == expected


def test_mirror_whose_summary_names_a_commit_that_it_lacks_is_served(hub, folder_of, monkeypatch):
    for file in folder_of("llama").iterdir():
        (hub.main / file.name).write_bytes(file.read_bytes())
    hub.in_summary["sha"] = "0" * 40
    expected = first_logprob(folder_of("llama"))
    assert first_logprob("some/model") == expected
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert first_logprob("some/model") == expected


def test_a_quant_that_two_models_have_is_not_guessed(hub):
    for name in ("m-1B-Q8_0", "m-1B-Instruct-Q8_0"):
        write_llama(hub.main / f"{name}.gguf", lambda _: "F16")
    with pytest.raises(SetupError, match=r"it has: m-1B-Instruct-Q8_0.gguf, m-1B-Q8_0.gguf"):
        open_source("some/model:Q8_0")


def test_faults_on_the_hub_are_found_before_any_download(hub, folder_of):
    write_llama(hub.main / "m-IQ2_XXS.gguf", lambda _: "IQ2_XXS")
    cut = write_llama(hub.main / "m-Q4_K_M.gguf", mixed)
    cut.write_bytes(cut.read_bytes()[:-5000])
    write_llama(hub.main / "m-Q6_K.gguf", mixed, split_max_tensors=12)
    (hub.main / "m-Q6_K-00002-of-00002.gguf").unlink()
    for file in folder_of("llama").iterdir():
        (hub.main / file.name.replace("model.s", "first.s")).write_bytes(file.read_bytes())
    index = {"weight_map": {"a": "first.safetensors", "b": "second.safetensors"}}
    (hub.main / "model.safetensors.index.json").write_text(json.dumps(index))
    faults = {":IQ2_XXS": "type IQ2_XXS", ":Q4_K_M": "truncated", ":Q6_K": "no m-Q6_K-00002"}
    for quant, message in (faults | {"": "no second.safetensors"}).items():
        with pytest.raises(SetupError, match=message):
            LLM(f"some/model{quant}")
    assert not [name for name in hub.downloads if name.endswith((".gguf", ".safetensors"))]


def test_revision_pins_a_download(hub, folder_of):
    for branch, family in (("main", "llama"), ("older", "qwen2")):
        (hub.root / branch).mkdir(exist_ok=True)
        for file in folder_of(family).iterdir():
            (hub.root / branch / file.name).write_bytes(file.read_bytes())
    older = write_llama(hub.root / "older/m-Q4_K_M.gguf", mixed)
    assert first_logprob("some/model", revision="older") == first_logprob(folder_of("qwen2"))
    assert first_logprob("some/model") == first_logprob(folder_of("llama"))
    assert first_logprob("some/model:Q4_K_M", revision="older") == first_logprob(older)
    with pytest.raises(SetupError, match="unheard"):
        LLM("some/model", revision="unheard")
    with pytest.raises(SetupError, match="--revision is for a model on the hub"):
        LLM(older, revision="older")
