"""The parts that measure memory, as the kernel's peak resident size. Linux only."""

import json
import os
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import yaml
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.workloads import CACHE, ROOT
from nudgeflow.config.model import ComputeSettings, ModelSettings
from nudgeflow.models.chat import Chat
from nudgeflow.models.hardware import pick_hardware
from nudgeflow.models.tiny import tiny_tokenizer
from nudgeflow.models.world import World
from nudgeflow.training import Job
from nudgeflow.training.policy import Policy
from nudgeflow.training.ranks import on_ranks

LLAMA_1B = {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
LLAMA_1B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True, "eos_token_id": 0}
PLANNED_MODELS = ("builtin:small", "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct")
PROMPT_TOKENS, ANSWER_TOKENS = 160, 32


def load_peak() -> dict[str, Any]:
    folder = CACHE / "llama-1b"
    if not (folder / "tokenizer.json").exists():
        config = AutoConfig.for_model("llama", **LLAMA_1B)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        tiny_tokenizer().save_pretrained(folder)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    job = Job(model=ModelSettings(name=str(folder)), output=Path(), compute=ComputeSettings(device="cpu", processes=4))
    ranks = on_ranks(load_on_a_rank, job)["ranks"]
    return {"load_peak_over_shard": round(max(each["peak_gb"] / each["shard_gb"] for each in ranks), 2), "load": ranks}


def load_on_a_rank(job: Job) -> dict[str, Any]:
    """An idle rank is one that has loaded the tiniest model, and so all the code."""
    hardware = pick_hardware(job.compute)
    world = World.join(hardware.device)
    Policy(ModelSettings(name="builtin:tiny"), job, hardware, world)
    idle = _status("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    policy = Policy(job.model, job, hardware, world)
    shard = sum(each.to_local().nbytes for each in policy.parameters())
    return {
        "ranks": world.gather({"peak_gb": round((_status("VmHWM") - idle) / 1e9, 3), "shard_gb": round(shard / 1e9, 3)})
    }


def plan_error() -> dict[str, Any]:
    rows = [row for model in PLANNED_MODELS for row in _planned_and_measured(model)]
    worst = max(abs(row["planned_gb"] / row["measured_gb"] - 1) for row in rows)
    return {"plan_error": round(worst, 2), "plan": rows}


def _planned_and_measured(model: str) -> list[dict[str, Any]]:
    """`plan` assumes the longest sequences that the settings allow, so the rows here are that long."""
    params = {
        "model": {"name": model},
        "compute": {"device": "cpu", "threads": os.cpu_count()},
        "data": {"train": "long", "max_prompt_tokens": PROMPT_TOKENS},
        "sft": {"max_rows": 8, "batch_size": 4, "learning_rate": 1e-6},
        "rl": {"prompts_per_step": 2, "group_size": 4, "max_new_tokens": ANSWER_TOKENS, "updates_per_step": 1},
        "evaluation": {"max_new_tokens": ANSWER_TOKENS},
    }
    params["rl"] |= {"skip_zero_advantage": False, "phases": [{"method": "grpo", "steps": 2}]}
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        _nudgeflow(root, "init", ".", "--recipe", "smoke")
        (root / "params.yaml").write_text(yaml.safe_dump(params))
        (root / "long.jsonl").write_text("".join(json.dumps(row) + "\n" for row in _long_rows(model)))
        _nudgeflow(root, "data", "add", "long", "long.jsonl")
        planned = {
            each["name"]: each["host_gb"] for each in json.loads(_nudgeflow(root, "plan", "--json")[0])["stages"]
        }
        for stage in ("ingest", "validate", "prepare"):
            _nudgeflow(root, "stage", stage)
        measured = {stage: _nudgeflow(root, "stage", stage)[1] for stage in ("sft", "rl:grpo")}
    return [
        {"model": model, "stage": each, "planned_gb": planned[each], "measured_gb": measured[each]} for each in measured
    ]


def _long_rows(model: str) -> list[dict[str, str]]:
    chat, rng = Chat(ModelSettings(name=model)), random.Random(0)

    def text(tokens: int, length: Any) -> str:
        words = ""
        while length(longer := f"{words} {rng.randrange(1000)}") <= tokens:
            words = longer
        return words.strip()

    def prompt_length(words: str) -> int:
        return len(chat.prompts([[{"role": "user", "content": words}]])[0])

    return [
        {
            "question": text(PROMPT_TOKENS, prompt_length),
            "answer": text(ANSWER_TOKENS - 6, lambda words: len(chat.response(words))) + "\n#### 7",
        }
        for _ in range(100)
    ]


def _nudgeflow(root: Path, *arguments: str) -> tuple[str, float]:
    """Its output, and its peak memory in GB."""
    peak = root / "peak"
    script = "import atexit, pathlib, runpy; atexit.register(lambda: pathlib.Path('peak').write_text("
    script += "pathlib.Path('/proc/self/status').read_text())); runpy.run_module('nudgeflow', run_name='__main__')"
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments], cwd=root, stdout=subprocess.PIPE, text=True, check=True
    )
    return done.stdout, round(_status("VmHWM", peak) / 1e9, 2)


def _status(field: str, file: Path = Path("/proc/self/status")) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", file.read_text())[1])
