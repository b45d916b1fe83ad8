"""What `import` registers, and what `model.name` loads, is the model that PEFT or transformers would run."""

import gc
import weakref
from copy import deepcopy

import pytest
import torch
from acting import GRID_MODEL
from families import FAMILIES, TEXT, Family
from inprocess import InProcess
from peft import LoraConfig, TrainableTokensConfig, get_peft_model
from safetensors.torch import load_file, save_file
from torch.nn.modules.module import register_module_module_registration_hook
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM

from nudgeflow.config.model import ModelSettings
from nudgeflow.errors import InputError
from nudgeflow.models.chat import Chat
from nudgeflow.models.loading import load_model, model_at
from nudgeflow.system.files import digest_file, read_json
from nudgeflow.training.export import check_export, export_checked

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

NEW = ["<ticket>", "<urgent>"]
BOTH = ["embed_tokens", "lm_head"]
PLAIN = {"target_modules": ["q_proj"]}
ADAPTERS = {
    "attention alone": PLAIN,
    "own head": PLAIN | {"modules_to_save": ["lm_head"]},
    "own embedding": PLAIN | {"modules_to_save": ["embed_tokens"]},
    "own both": PLAIN | {"modules_to_save": BOTH},
    "own both, kept tied": PLAIN | {"modules_to_save": BOTH, "ensure_weight_tying": True},
    "LoRA on the head": {"target_modules": ["lm_head"]},
    "LoRA on the embedding": {"target_modules": ["embed_tokens"]},
    "LoRA on both": {"target_modules": BOTH},
    "LoRA on both, kept tied": {"target_modules": BOTH, "ensure_weight_tying": True},
    "some tokens": PLAIN | {"trainable_token_indices": [5, 257]},
}


@pytest.fixture(autouse=True)
def quick_collections():
    """Each check collects garbage, and would walk through all that the test run has imported."""
    gc.freeze()
    yield
    gc.unfreeze()


def llama(tied):
    return Family("llama", TEXT | {"tie_word_embeddings": tied}, True)


def train(folder, family, config, new=(), size=None, **saving):
    """Saves an adapter. Returns its settings, some ids with the last of the vocabulary, and PEFT's logits for them."""
    base = family.auto.from_pretrained(family.save(folder / "base"))
    tokenizer = AutoTokenizer.from_pretrained(folder / "base")
    if tokenizer.add_tokens(list(new)) or size:
        base.resize_token_embeddings(size or len(tokenizer), mean_resizing=False)
    tuned = get_peft_model(base, LoraConfig(**deepcopy(config)) if isinstance(config, dict) else config).eval()
    ids = torch.tensor([[5, 40, 41, *range(len(tokenizer) - 3, len(tokenizer)), 42]])
    with torch.no_grad():
        for weight in (each for each in tuned.parameters() if each.requires_grad):
            weight.add_(0.1 * torch.randn_like(weight))
        tuned.save_pretrained(folder / "tuned", **saving)
        tokenizer.save_pretrained(folder / "tuned")
        return ModelSettings(name=str(folder / "tuned")), ids, tuned(input_ids=ids).logits


def assert_exported_whole(folder, family, adapter, ids, wanted):
    export_checked(adapter, folder / "out", "float32")
    for model in (load_model(adapter, torch.float32), family.auto.from_pretrained(folder / "out")):
        torch.testing.assert_close(model(ids).logits, wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("new", [(), NEW], ids=["same tokens", "added tokens"])
@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_comes_out_as_peft_runs_it(tmp_path, kind, tied, new):
    trained = train(tmp_path, llama(tied), ADAPTERS[kind], new)
    if new and not tied and kind in ("LoRA on the head", "LoRA on the embedding"):  # PEFT saves only that layer
        with pytest.raises(InputError, match=r"no weights for token 258.*modules_to_save"):
            load_model(trained[0], torch.float32)
        return
    assert_exported_whole(tmp_path, llama(tied), *trained)
    stays_tied = tied and (kind in ("attention alone", "some tokens") or kind == "own both, kept tied")
    if kind != "LoRA on both, kept tied":  # the two products may round apart
        assert read_json(tmp_path / "out/config.json")["tie_word_embeddings"] == stays_tied


@pytest.mark.parametrize(
    ("family", "config", "options"),
    [
        (llama(True), PLAIN | {"trainable_token_indices": [258, 259]}, {"save_embedding_layers": False}),
        (llama(True), TrainableTokensConfig(token_indices=[258, 259]), {"save_embedding_layers": False}),
        (llama(True), ADAPTERS["own both"], {"size": 320}),
        (llama(True), ADAPTERS["own both"], {"safe_serialization": False}),
        (FAMILIES["Gemma 3"], ADAPTERS["own both"], {}),
    ],
    ids=["only the new rows", "no LoRA", "padded", "pickled", "with a tower"],
)
def test_added_tokens_are_kept_however_they_were_saved(tmp_path, family, config, options):
    adapter, ids, wanted = train(tmp_path, family, config, NEW, **options)
    assert_exported_whole(tmp_path, family, adapter, ids, wanted)
    assert Chat(adapter).prompts([[{"role": "user", "content": "<urgent>"}]]) == [(259, 1)]


@pytest.mark.parametrize(
    ("config", "cause"),
    [(PLAIN, "has 260 tokens"), (PLAIN | {"trainable_token_indices": [258, 259]}, "no weights for token 258")],
)
def test_added_tokens_whose_weights_were_not_saved_are_refused(tmp_path, config, cause):
    adapter, _, _ = train(tmp_path, llama(False), config, NEW, save_embedding_layers=False)
    with pytest.raises(InputError, match=cause):
        export_checked(adapter, tmp_path / "out", "float32")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_whole_model_of_any_family_passes(tmp_path, name, dtype):
    export_checked(ModelSettings(name=str(FAMILIES[name].save(tmp_path / "base"))), tmp_path / "out", dtype)
    assert read_json(tmp_path / "out/config.json")["dtype"] == dtype


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_copy_with_another_head_is_found_in_either_precision(tmp_path, dtype):
    adapter, _, _ = train(tmp_path, llama(True), ADAPTERS["own both"], NEW)
    export_checked(adapter, out := tmp_path / "out", dtype)
    weights = load_file(out / "model.safetensors")
    save_file(weights | {"lm_head.weight": weights["model.embed_tokens.weight"].clone()}, out / "model.safetensors")
    with pytest.raises(InputError, match=r"logits that differ.*merge it with PEFT"):
        check_export(adapter, out, getattr(torch, dtype))


def test_a_copy_that_is_wrong_only_in_an_added_token_is_found(tmp_path):
    adapter, _, _ = train(tmp_path, llama(True), ADAPTERS["own both"], NEW)
    export_checked(adapter, out := tmp_path / "out", "float32")
    weights = {name: each.clone() for name, each in load_file(out / "model.safetensors").items()}
    weights["model.embed_tokens.weight"][258] = 0
    save_file(weights, out / "model.safetensors")
    with pytest.raises(InputError, match="logits that differ"):
        check_export(adapter, out, torch.float32)


def test_one_model_is_in_memory_at_a_time(tmp_path):
    adapter, _, _ = train(tmp_path, llama(True), ADAPTERS["own both"])
    made, alive = weakref.WeakSet(), []

    def count(module, name, child):
        """The models that hold weights while another is being made."""
        if isinstance(module, LlamaForCausalLM) and module not in made:
            made.add(module)
            alive.append(sum(not next(each.parameters(), torch.empty(0, device="meta")).is_meta for each in made))

    with register_module_module_registration_hook(count):
        export_checked(adapter, tmp_path / "out", "float32")
    assert alive and not any(alive)


def test_an_action_policy_passes_and_so_does_its_export(tmp_path):
    export_checked(GRID_MODEL, tmp_path / "first", "float32")
    export_checked(model_at(GRID_MODEL, tmp_path / "first"), tmp_path / "second", "float32")
    assert digest_file(tmp_path / "first/model.safetensors") == digest_file(tmp_path / "second/model.safetensors")


def test_import_refuses_a_model_without_a_head_and_takes_an_adapter_and_a_builtin_one(tmp_path):
    adapter, ids, wanted = train(tmp_path, llama(True), ADAPTERS["own both"], NEW)
    headless = llama(False).save(tmp_path / "headless")
    AutoModelForCausalLM.from_pretrained(headless).model.save_pretrained(headless)
    shell = InProcess.init(tmp_path / "workspace")
    assert "lacks 1 of its weights, such as lm_head.weight" in shell("nudgeflow", "import", headless, status=2).stderr
    assert "is version 1" in shell("nudgeflow", "import", "builtin:small").stdout
    shell("nudgeflow", "import", adapter.name)
    shell("nudgeflow", "export", tmp_path / "out")
    given = AutoModelForCausalLM.from_pretrained(tmp_path / "out")(ids).logits
    torch.testing.assert_close(given, wanted, atol=1e-4, rtol=1e-4)
