"""Model folders as people save and edit them. Each gives the right output, or names its fault."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import models
from tests.support.rig import tokens
from warmturn import LLM, SetupError
from warmturn.engine.limits import read_generation
from warmturn.model.config import read_config
from warmturn.model.fingerprint import fingerprint

FULL, SLIDING = models.FULL, models.SLIDING
PLAIN = {"rope_type": "default", "rope_theta": 300.0}
YARN = {"factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **YARN}
BY_LAYER = {FULL: PLAIN, SLIDING: PLAIN | {"rope_theta": 50.0}}
LINEAR = {"rope_type": "linear", "factor": 8.0}


@pytest.fixture
def folder(folder_of, tmp_path):
    return shutil.copytree(folder_of("llama"), tmp_path / "model")


@pytest.fixture
def scores_of(make_rig):
    return lambda folder: make_rig(folder).run(tokens(40), max_tokens=3).output.scores


def edit(folder, file="config.json", without=(), **fields):
    settings = json.loads((folder / file).read_text()) | fields
    (folder / file).write_text(json.dumps({k: v for k, v in settings.items() if k not in without}))


def rename(folder, renamed):
    path = folder / "model.safetensors"
    save_file({renamed(key): value.clone() for key, value in load_file(path).items()}, path)


def shard(folder, **options):
    model = models.make_model("llama").bfloat16()
    model.save_pretrained(folder, max_shard_size="60KB", **options)


@pytest.mark.parametrize(
    ("family", "saved", "pasted", "meant"),
    [
        ("qwen3", PLAIN, {"rope_type": "yarn", **YARN}, PLAIN | YARN | {"rope_type": "yarn"}),
        ("qwen2", PLAIN, {"type": "yarn", **YARN}, PLAIN | YARN | {"rope_type": "yarn"}),
        ("llama", PLAIN | LLAMA3, LINEAR, PLAIN | LINEAR),
        ("llama", PLAIN | LLAMA3, {"factor": 9.0}, PLAIN | LLAMA3 | {"factor": 9.0}),
        (
            "qwen3_5",
            PLAIN | {"partial_rotary_factor": 0.5},
            {"rope_type": "yarn", **YARN},
            PLAIN | YARN | {"rope_type": "yarn", "partial_rotary_factor": 0.5},
        ),
        ("gemma3", BY_LAYER, {"type": "linear", "factor": 8.0}, BY_LAYER | {FULL: PLAIN | LINEAR}),
        ("gemma4", BY_LAYER, LINEAR, BY_LAYER | {FULL: PLAIN | LINEAR}),
    ],
)
def test_pasted_rope_scaling_keeps_the_models_own_parameters(
    family, saved, pasted, meant, tmp_path, make_rig
):
    oracle = models.make_model(family, rope_parameters=json.loads(json.dumps(meant)))
    edit(models.save(oracle, tmp_path), rope_parameters=saved, rope_scaling=pasted)
    ticket = make_rig(tmp_path).run(tokens(150), max_tokens=0, score_prompt=True)
    found = [score.logprob for score in ticket.output.prompt_scores]
    assert np.abs(found - models.oracle_logprobs(oracle, ticket.prompt)).max() < 1e-3


def test_fingerprint_is_of_the_rope_that_is_served(folder):
    """Or state that was stored while the block was misread would pass for right."""
    edit(folder, rope_parameters=PLAIN, rope_scaling=LINEAR)
    pasted = fingerprint(folder, [], "bfloat16")
    edit(folder, without=["rope_scaling"], rope_parameters=PLAIN | LINEAR)
    assert fingerprint(folder, [], "bfloat16") == pasted


def test_block_pasted_above_a_null_of_the_same_name_counts(folder):
    edit(folder, rope_scaling=None)
    path = folder / "config.json"
    block = json.dumps({"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 4096})
    path.write_text(f'{{"rope_scaling": {block}, {path.read_text()[1:]}')
    assert read_config(folder).max_positions == 4 * 4096
    path.write_text(f'{{"vocab_size": 7, {path.read_text()[1:]}')
    with pytest.raises(SetupError, match="vocab_size twice"):
        read_config(folder)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"rope_scaling": {"factor": 4.0}}, "factor needs a rope_type"),
        ({"rope_parameters": PLAIN | YARN | {"type": "yarn"}}, "disagree"),
        ({"rope_parameters": PLAIN | {"rope_theta": 0}}, "rope_theta=0"),
        ({"rope_scaling": LINEAR | {"factor": "4"}}, "factor"),
        ({"rope_scaling": "yarn"}, "rope"),
        ({"rope_parameters": PLAIN, "rope_theta": 5e5}, "rope_theta=500000.0 has no effect"),
        ({"rope_parameters": LINEAR}, "lost its rope_theta"),
        ({"rope_scaling": LINEAR, "text_config": {}}, "move it into text_config"),
        ({"eos_token_id": "<|im_end|>"}, "eos_token_id"),
        ({"num_hidden_layers": 2.5}, "num_hidden_layers"),
        ({"file": "generation_config.json", "eos_token_id": [2, "</s>"]}, "eos_token_id"),
        ({"file": "generation_config.json", "do_sample": "no"}, "do_sample"),
        ({"file": "generation_config.json", "suppress_tokens": [[1], 2]}, "suppress_tokens"),
    ],
)
def test_edit_that_would_be_passed_over_is_named(fields, named, folder):
    edit(folder, **fields)
    with pytest.raises(SetupError, match=named):
        LLM(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_with_a_byte_order_mark_load(encoding, folder, scores_of):
    expected = scores_of(folder)
    (folder / "model.safetensors").unlink()
    shard(folder)
    names = ["generation_config.json", "model.safetensors.index.json"]
    for name in ["config.json", *names] if encoding == "utf-8-sig" else names:
        (folder / name).write_text((folder / name).read_text(), encoding, newline="\r\n")
    assert scores_of(folder) == expected


def test_numbers_as_json_tools_rewrite_them(folder_of, tmp_path, scores_of):
    folder = shutil.copytree(folder_of("granite"), tmp_path / "model")
    expected = scores_of(folder)
    edit(folder, hidden_size=64.0, num_hidden_layers="3", logits_scaling=2, rms_norm_eps="1e-6")
    edit(folder, "generation_config.json", top_k=5.0, do_sample="false", eos_token_id=["7", 9.0])
    assert scores_of(folder) == expected
    generation = read_generation(folder, models.VOCAB)
    assert (generation.defaults["top_k"], generation.defaults["temperature"]) == (5, 0)
    assert generation.eos_ids == {7, 9}


def test_only_ends_of_text_that_the_files_state_stop_a_reply(folder, tmp_path):
    edit(folder, without=["eos_token_id"])
    assert read_config(folder).eos_token_id == []  # and not Llama 2's
    text = models.make_config("gemma3", eos_token_id=5).to_dict()
    wrapper = {"model_type": "gemma3", "eos_token_id": [7], "text_config": text}
    (tmp_path / "config.json").write_text(json.dumps(wrapper))
    assert read_config(tmp_path).eos_token_id == [7, 5]


@pytest.mark.parametrize("is_alone", [False, True])
@pytest.mark.parametrize("file", ["adapter_config.json", "adapter_model.safetensors"])
def test_adapter_is_refused_by_name(file, is_alone, folder, folder_of):
    for name in ("config.json", "model.safetensors") if is_alone else ():
        (folder / name).unlink()
    (folder / file).write_text(json.dumps({"peft_type": "LORA", "base_model_name_or_path": "a/b"}))
    base = "a/b" if file == "adapter_config.json" else "its base model"
    with pytest.raises(SetupError, match=rf"LoRA.*\({file}\).*Merge it into {base}"):
        LLM(folder)
    with pytest.raises(SetupError, match=r"the drafter .* cannot be used.*LoRA"):
        LLM(folder_of("llama"), speculative_config={"model": str(folder)})


def no_index(folder):
    (folder / "model.safetensors").unlink()
    shard(folder)
    (folder / "model.safetensors.index.json").unlink()


def index_left_behind(folder):
    shard(folder)
    for file in folder.glob("model-0*"):
        file.unlink()


def tensor_in_two_shards(folder, scale=1):
    norm = load_file(folder / "model.safetensors")["model.norm.weight"] * scale
    no_index(folder)
    save_file({"model.norm.weight": norm}, folder / "extra.safetensors")


def resource_forks(folder):
    no_index(folder)
    (folder / "._model-00001-of-00004.safetensors").write_bytes(b"\0\5\x16\7")


SAVED = {
    "shards without their index": no_index,
    "an index whose shards have gone": index_left_behind,
    "a tensor in two shards": tensor_in_two_shards,
    "the files that macOS adds": resource_forks,
    "another name": lambda f: (f / "model.safetensors").rename(f / "finetuned.safetensors"),
    "compiled": lambda f: rename(f, lambda key: f"_orig_mod.{key}"),
    "distributed": lambda f: rename(f, lambda key: f"module.{key}"),
    "tied, with only the head": lambda f: rename(
        f, lambda key: key.replace("model.embed_tokens", "lm_head")
    ),
    "no generation config": lambda f: (f / "generation_config.json").unlink(),
    "a dtype that is out of date": lambda f: edit(f, dtype="float32"),
}


@pytest.mark.parametrize("way", SAVED)
def test_weights_saved_in_another_way_give_the_same_output(way, folder, scores_of):
    expected = scores_of(folder)
    SAVED[way](folder)
    assert scores_of(folder) == expected


def missing_shard(folder):
    (folder / "model.safetensors").unlink()
    shard(folder)
    next(folder.glob("model-00002*")).unlink()


def in_a_subfolder(folder):
    (folder / "checkpoint-500").mkdir()
    (folder / "config.json").rename(folder / "checkpoint-500/config.json")


def quantised(folder):
    weights = load_file(path := folder / "model.safetensors")
    del weights["model.layers.0.mlp.up_proj.weight"]
    weights["model.layers.0.mlp.up_proj.qweight"] = torch.zeros(8, 88, dtype=torch.int32)
    save_file({key: value.clone() for key, value in weights.items()}, path)


FAULTS = {
    "both model.safetensors and the shards": shard,
    "has no model-00002": missing_shard,
    "different values of model.norm.weight": lambda f: tensor_in_two_shards(f, scale=2),
    "checkpoint-500 has one": in_a_subfolder,
    "hold model.layers.0.mlp.up_proj.qweight": quantised,
    "hold base_model.model": lambda f: rename(f, lambda key: f"base_model.model.{key}"),
    "not pytorch_model.bin": lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"),
    "git lfs pull": lambda f: (f / "model.safetensors").write_text(
        "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
    ),
}


@pytest.mark.parametrize("named", FAULTS)
def test_fault_in_the_folder_is_named(named, folder):
    FAULTS[named](folder)
    with pytest.raises(SetupError, match=named):
        LLM(folder)


def test_file_given_for_its_folder(folder):
    with pytest.raises(SetupError, match="is a file; give the folder"):
        LLM(folder / "model.safetensors")
