"""An export means the same to transformers 4 as to transformers 5."""

import os
import subprocess
import sys
from copy import deepcopy
from functools import partial
from pathlib import Path

import pytest
import torch
from families import FAMILIES, MIXED, TEXT, Family
from plain_models import SMALL
from safetensors.torch import load_file
from tokenizers import pre_tokenizers
from training import read_exports
from transformers import GemmaTokenizer, GPT2Tokenizer, LlamaTokenizer, Qwen2Tokenizer

from nudgeflow.config.model import ModelSettings
from nudgeflow.models.portability import make_portable
from nudgeflow.models.tiny import tiny_tokenizer
from nudgeflow.system.files import digest_files, read_json
from nudgeflow.training import export, export_model

ROOT = Path(__file__).parents[2]
UNKNOWN_TO_4 = {"Qwen3.5", "Gemma 4"}
BASE = {"rope_theta": 321.0}
STRETCHED = BASE | {"original_max_position_embeddings": 16}
YARN = STRETCHED | {"rope_type": "yarn", "factor": 8.0}
LLAMA3 = STRETCHED | {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LINEAR = BASE | {"rope_type": "linear", "factor": 8.0}
HALF = BASE | {"partial_rotary_factor": 0.5}
MAMBA = {"num_heads": 8, "head_dim": 16, "n_groups": 1, "state_size": 8, "chunk_size": 16}
GRANITE = {"layer_types": ["linear_attention", "full_attention"], "mamba_n_heads": 8, "mamba_d_state": 8}
GRANITE |= {"mamba_chunk_size": 16, "shared_intermediate_size": 32, "num_local_experts": 2}


def longrope(pairs):
    return STRETCHED | {"rope_type": "longrope", "short_factor": [1.5] * pairs, "long_factor": [4.0] * pairs}


def by_layer(local):
    return {"full_attention": LINEAR, "sliding_attention": {"rope_theta": local}}


def rotating(model_type, rope, config=TEXT, **more):
    return Family(model_type, config | {"rope_parameters": deepcopy(rope), "max_position_embeddings": 128} | more, True)


MODELS = FAMILIES | {
    "another base": rotating("llama", BASE),
    "llama3": rotating("llama", LLAMA3),
    "yarn": rotating("qwen3", YARN),
    "yarn with no factor": rotating("qwen3", YARN | {"factor": None}),
    "dynamic": rotating("llama", BASE | {"rope_type": "dynamic", "factor": 2.0}, max_position_embeddings=16),
    "longrope": rotating("llama", longrope(8) | {"factor": 3.0}),
    "longrope of Phi": rotating("phi3", HALF | longrope(4), original_max_position_embeddings=16),
    "latent yarn": rotating(
        "deepseek_v3", YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}, FAMILIES["DeepSeek-V3"].config
    ),
    "gpt-oss unscaled": rotating("gpt_oss", BASE | {"rope_type": "default"}, FAMILIES["gpt-oss"].config),
    "local base": rotating("gemma3_text", by_layer(45.0), TEXT | MIXED),
    "OLMo 3": rotating("olmo3", by_layer(321.0), TEXT | MIXED),
    "partly rotary": rotating("stablelm", HALF),
    "GPT-NeoX": rotating("gpt_neox", HALF, SMALL, intermediate_size=96),
    "Mamba 2": Family("mamba2", SMALL | MAMBA, False),
    "Granite 4": rotating("granitemoehybrid", BASE, TEXT | GRANITE, position_embedding_type="rope"),
}

BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())
PIECES = ["<unk>", "<s>", "</s>", "▁", *map(chr, range(33, 127)), "\n", "é"]
NAMED = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
TOKENIZERS = {
    "GPT-2's": partial(GPT2Tokenizer, symbols=BYTES, add_prefix_space=True, extra_special_tokens=["<turn>"]),
    "Qwen's": partial(Qwen2Tokenizer, symbols=BYTES, extra_special_tokens=["<turn>"]),
    "Llama 2's": partial(LlamaTokenizer, symbols=PIECES, add_prefix_space=True, add_bos_token=True),
    "Gemma's": partial(GemmaTokenizer, symbols=PIECES, extra_special_tokens={"image_token": "<image>"}),
}
CASES = [name for name in (*MODELS, *TOKENIZERS) if name not in UNKNOWN_TO_4]


def save_source(name, folder):
    if name in MODELS:
        return MODELS[name].save(folder)
    Family("llama", TEXT | {"vocab_size": 270}, True).save(folder)
    options = TOKENIZERS[name].keywords | NAMED
    symbols = dict.fromkeys([*PIECES[:3], *options.pop("symbols")])
    tokenizer = TOKENIZERS[name].func(vocab={each: at for at, each in enumerate(symbols)}, merges=[], **options)
    tokenizer.chat_template = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    tokenizer.save_pretrained(folder)
    return folder


def exported(name, folder):
    source = save_source(name, folder / "sources" / name)
    export_model(ModelSettings(name=str(source), prompt_template="Sort: {prompt}"), None, folder / name, "float32")
    return folder / name


def assert_same(given, wanted):
    assert "error" not in given, given["error"]
    assert given | {"logits": None} == wanted | {"logits": None}
    torch.testing.assert_close(given["logits"], wanted["logits"], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("another base", {"rope_theta": 321.0, "rope_scaling": None, "torch_dtype": "float32"}),
        ("llama3", {"rope_scaling": {name: value for name, value in LLAMA3.items() if name != "rope_theta"}}),
        ("local base", BASE | {"rope_local_base_freq": 45.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
        ("GPT-NeoX", {"rotary_emb_base": 321.0, "rotary_pct": 0.5}),
        ("partly rotary", HALF),
        ("Qwen3 MoE", {"num_experts": 4}),
        ("Mamba 2", {"time_step_limit": [0.0, float("inf")]}),
    ],
)
def test_the_config_has_the_names_that_4_reads(tmp_path, name, wanted):
    config = read_json(exported(name, tmp_path) / "config.json")
    assert {key: config[key] for key in wanted} == wanted


def test_a_vision_tower_has_the_names_that_4_reads(tmp_path):
    weights = load_file(exported("Gemma 3", tmp_path) / "model.safetensors")
    assert "vision_tower.vision_model.post_layernorm.weight" in weights


@pytest.mark.parametrize("name", ["Gemma 3", "yarn with no factor", "longrope", "longrope of Phi", *TOKENIZERS])
def test_an_export_of_an_export_has_the_same_bytes(tmp_path, name):
    export_model(ModelSettings(name=str(first := exported(name, tmp_path))), None, tmp_path / "again", "float32")
    assert digest_files(tmp_path / "again") == digest_files(first)


def test_the_tokenizer_has_a_class_and_a_template_that_4_finds(tmp_path):
    export_model(ModelSettings(name="builtin:tiny"), None, tmp_path, "float32")
    settings = read_json(tmp_path / "tokenizer_config.json")
    assert settings["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert settings["chat_template"] == tiny_tokenizer().chat_template
    settings = read_json(exported("Qwen's", tmp_path) / "tokenizer_config.json")
    assert settings["additional_special_tokens"] == ["<turn>"] and "extra_special_tokens" not in settings


@pytest.mark.parametrize("name", [*CASES, *sorted(UNKNOWN_TO_4)])
def test_a_folder_stored_earlier_is_made_portable_once_and_stays_the_same_to_5(tmp_path, monkeypatch, name):
    monkeypatch.setattr(export, "make_portable", lambda folder: None)  # as earlier releases wrote it
    before = read_exports.read(folder := exported(name, tmp_path))
    make_portable(folder)
    once = digest_files(folder)
    make_portable(folder)
    assert digest_files(folder) == once
    after = read_exports.read(folder)
    assert torch.equal(after.pop("logits"), before.pop("logits")) and after == before


@pytest.fixture(scope="module")
def under_4(tmp_path_factory):
    """The folder of the exports, and what transformers 4 makes of each."""
    subprocess.run([ROOT / ".ci/install-transformers4"], env=os.environ | {"PYTHON": sys.executable}, check=True)
    folder = tmp_path_factory.mktemp("exports")
    exports = [exported(name, folder) for name in CASES]
    whole = {"SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct", "builtin": "builtin:small"}
    for name, model in whole.items():
        export_model(ModelSettings(name=model, system_prompt="Be brief."), None, folder / name, "float32")
    export_model(ModelSettings(name=str(folder / "yarn")), None, folder / "an export's export", "float32")
    exports += [folder / name for name in (*whole, "an export's export")]
    environment = os.environ | {"PYTHONPATH": str(ROOT / ".venv-transformers4"), "HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, read_exports.__file__, folder / "read.pt", *exports], env=environment, check=True)
    readings = torch.load(folder / "read.pt")
    assert readings["version"].startswith("4.")
    return folder, readings


@pytest.mark.slow
@pytest.mark.parametrize("name", [*CASES, "SmolLM2", "builtin", "an export's export"])
def test_transformers_4_gives_the_same_tokens_and_logits(under_4, name):
    folder, readings = under_4
    assert_same(readings[name], read_exports.read(folder / name))
