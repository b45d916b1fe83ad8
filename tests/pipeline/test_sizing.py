"""`nudgeflow plan`, on folders that have only a config."""

import json
import re

import pytest
from inprocess import InProcess
from ruamel.yaml import YAML
from transformers import AutoConfig

from nudgeflow.config.loading import RECIPES, parse_settings, recipe_file
from nudgeflow.config.model import ModelSettings
from nudgeflow.errors import InputError
from nudgeflow.models.loading import load_tokenizer
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.pipeline.preflight import check_fit
from nudgeflow.pipeline.sizing import machine_for, size_stages
from nudgeflow.system.files import write_json_lines

QWEN3 = {"vocab_size": 151936, "head_dim": 128, "num_key_value_heads": 8, "dtype": "bfloat16"}
SHAPES = {
    "8b": {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_attention_heads": 32},
    "32b": {"hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 64, "num_attention_heads": 64},
}


@pytest.fixture(scope="module", params=SHAPES)
def workspace(request, tmp_path_factory):
    shell = InProcess.init(tmp_path_factory.mktemp("plan"), f"qwen3-{request.param}")
    AutoConfig.for_model("qwen3", **QWEN3, **SHAPES[request.param]).save_pretrained(shell.root / "base")
    return shell


def plan(shell, *settings):
    # The whole path, as a process remembers each model's shape by its name.
    options = [f"--set={each}" for each in (f"model.name={shell.root / 'base'}", *settings)]
    stages = json.loads(shell("nudgeflow", "plan", "--gpu-gb", 80, "--json", *options).stdout)["stages"]
    return {stage["name"]: stage for stage in stages}


def test_the_recipe_fits_its_gpus(workspace, request):
    stages = plan(workspace)
    assert all(stage["fits"] and not stage["remedy"] for stage in stages.values())
    assert 16 < stages["sft"]["gpu_gb"] <= 80 and stages["ingest"]["gpu_gb"] == 0
    two_bytes_a_parameter = {"8b": 16, "32b": 66}[request.node.callspec.params["workspace"]]
    assert round(stages["export"]["disk_gb"]) == two_bytes_a_parameter


def test_on_one_gpu_it_does_not_and_the_remedy_works(workspace):
    alone = ["compute.processes=1", "compute.hosts=1", "compute.engine={}", "compute.activation_checkpointing=false"]
    stage = plan(workspace, *alone)["rl:on-policy"]
    assert not stage["fits"] and stage["gpu_gb"] > 130
    assert plan(workspace, *alone, *stage["remedy"])["rl:on-policy"]["fits"]


def test_shorter_limits_come_before_adapters_and_those_before_more_gpus(workspace, request):
    builtin_tokenizer = load_tokenizer(ModelSettings(name="builtin:tiny"))
    small = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "num_attention_heads": 16}
    AutoConfig.for_model("qwen3", **QWEN3, **small).save_pretrained(workspace.root / "small")
    for folder in ("small", "base"):
        builtin_tokenizer.save_pretrained(workspace.root / folder)
    rows = [{"text": f"ticket {'x' * row}", "label": "ab"[row % 2]} for row in range(100)]
    write_json_lines(workspace.root / "rows.jsonl", rows)
    workspace("nudgeflow", "data", "add", "tickets", "rows.jsonl")
    alone = ["compute={token_budget: 2048}", "data.train=tickets", "data.max_prompt_tokens=30000"]

    def remedy(*settings):
        [flags] = {tuple(stage["remedy"]) for stage in plan(workspace, *settings).values() if not stage["fits"]}
        assert all(stage["fits"] for stage in plan(workspace, *settings, *flags).values())
        return dict(flag.split("=") for flag in flags)

    found = remedy(*alone, f"model.name={workspace.root / 'small'}")
    assert found.keys() <= {"data.max_prompt_tokens", "rl.max_new_tokens", "evaluation.max_new_tokens"}
    assert len(rows[-1]["text"]) < int(found["data.max_prompt_tokens"]) < 300
    if request.node.callspec.params["workspace"] == "8b":
        found = remedy(*alone)
        assert "model.lora" in found and "compute.processes" not in found


def test_a_run_that_cannot_fit_is_refused_before_any_stage(workspace, monkeypatch):
    monkeypatch.setattr("nudgeflow.pipeline.sizing.host_bytes", lambda: 24e9)
    with workspace.inside():
        pipeline = Pipeline.load([f"model.name={workspace.root / 'base'}", "compute={device: cpu}"])
        with pytest.raises(InputError, match=r"sft needs \d+ GB for the weights and the optimiser alone"):
            check_fit(pipeline.workspace, pipeline.settings, pipeline.stages)


def test_bad_input_is_named(workspace):
    assert "--gpu-gb is -1" in workspace("nudgeflow", "plan", "--gpu-gb", -1, status=2).stderr


@pytest.mark.parametrize("recipe", sorted(path.stem for path in RECIPES.glob("*-qwen3-*.yaml")))
def test_each_papers_recipe_fits_one_gpu(recipe, tmp_path):
    text = recipe_file(recipe).read_text()
    for name, (width, inner, layers, heads) in {"1.7B": (2048, 6144, 28, 16), "4B": (2560, 9728, 36, 32)}.items():
        shape = dict(zip(SHAPES["8b"], (width, inner, layers, heads), strict=True))
        AutoConfig.for_model("qwen3", **QWEN3, **shape, tie_word_embeddings=True).save_pretrained(tmp_path / name)
        text = re.sub(rf"Qwen/Qwen3-{name}[\w-]*", str(tmp_path / name), text)
    settings = parse_settings(YAML(typ="safe").load(text))
    assert [stage for stage in size_stages(settings, machine_for(settings, 80)) if not stage["fits"]] == []
