"""How fast rollouts are made: the built-in sampler against others, and what help costs.

python -m benchmarks.sampling [--only engines|intervention|mentor] [--vllm PYTHON] [--json]

engines: 8 GSM8K prompts with 8 samples of up to 64 tokens, by us, by `generate` and, if given, by vLLM.
intervention: MAWPS rollouts of the SFT model, with the reference judge and without, in time per token kept.
mentor: rollouts with a judge against MENTOR's, on GSM8K, with SmolLM2-360M as the judge and as the teacher.
"""

import argparse
import json
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from benchmarks import workloads
from benchmarks.workloads import now, spread
from nudgeflow.config.model import ComputeSettings, ModelSettings
from nudgeflow.config.training import Phase
from nudgeflow.explore.metrics import rollout_metrics
from nudgeflow.explore.stream import Stream
from nudgeflow.models.chat import Chat
from nudgeflow.models.hardware import pick_hardware
from nudgeflow.models.loading import load_model
from nudgeflow.problem import Problem
from nudgeflow.sampling import Request, open_engine
from nudgeflow.system.commands import quieten_dependencies
from nudgeflow.training import Job
from nudgeflow.training.rl import RlTrainer

TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
BUILTIN = ComputeSettings.model_validate({"engine": {"kind": "builtin"}})


class Made(NamedTuple):
    tokens: int
    judge_tokens: int = 0


Contender = Callable[[int], Made]  # makes the batch of a round


def race(contenders: dict[str, Contender], repeats: int) -> dict[str, Any]:
    """Tokens a second, taking turns after a round of warm-up; and the first contender's ratio to each other."""
    made: dict[str, list[Made]] = {name: [] for name in contenders}
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for round_ in range(repeats + 1):
        for name, contender in contenders.items():
            started = now()
            batch, took = contender(round_), now() - started
            print(f"{name}: {batch.tokens} tokens in {took:.1f} s", file=sys.stderr, flush=True)
            if round_:
                made[name].append(batch)
                seconds[name].append(took)
    rates = {name: [each.tokens / took for each, took in zip(made[name], seconds[name], strict=True)] for name in made}
    first, *others = rates
    ratios = {f"{first}_over_{name}": round(median(rates[first]) / median(rates[name]), 2) for name in others}
    return ratios | {
        "tokens_per_second": {name: spread(values) for name, values in rates.items()},
        "seconds": {name: spread(values) for name, values in seconds.items()},
        "judge_share": {
            name: round(sum(each.judge_tokens for each in batches) / sum(each.tokens for each in batches), 4)
            for name, batches in made.items()
        },
    }


def engines(arguments: argparse.Namespace, resources: ExitStack) -> dict[str, Contender]:
    hardware = pick_hardware(BUILTIN)
    folder = workloads.random_qwen3(arguments.data) if hardware.device.type == "cuda" else workloads.smollm()
    model, problems = ModelSettings(name=str(folder)), workloads.problems_of(arguments.data, "gsm8k")
    chat, plain = Chat(model), load_model(model, hardware.dtype).to(hardware.device)

    def prompts(round_: int) -> list[tuple[int, ...]]:
        return chat.prompts([problem.messages for problem in problems[8 * round_ : 8 * round_ + 8] for _ in range(8)])

    def through(compute: ComputeSettings) -> Contender:
        engine = resources.enter_context(closing(open_engine(model, compute, chat.stop_ids)))

        def sample(round_: int) -> Made:
            requests = [Request(prompt, 64, seed) for seed, prompt in enumerate(prompts(round_))]
            return Made(sum(len(done.tokens) for done in engine.generate(requests, 1.0)))

        return sample

    def generate(round_: int) -> Made:
        rows = [torch.tensor(prompt, device=hardware.device) for prompt in prompts(round_)]
        ids = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
        options = {"do_sample": True, "top_k": 0, "max_new_tokens": 64}
        output = plain.generate(ids.clamp(min=0), attention_mask=(ids >= 0).long(), **options)
        stops = (output[:, ids.shape[1] :] == chat.end_of_turn).cumsum(1)
        return Made(int((stops == 0).sum() + stops[:, -1].bool().sum()))

    contenders = {"builtin": through(BUILTIN), "generate": generate}
    if arguments.vllm:
        engine = {"kind": "vllm", "python": arguments.vllm, "arguments": arguments.vllm_arguments}
        contenders["vllm"] = through(ComputeSettings.model_validate({"engine": engine}))
    return contenders


def explorer(model: Path, problems: list[Problem], resources: ExitStack, **settings: Any) -> Contender:
    job = Job(model=ModelSettings(name=str(model)), compute=BUILTIN, output=Path())
    phase = Phase.model_validate({"steps": 1} | settings)
    trainer = RlTrainer(job, phase, problems, workloads.QuickGrader(), resources)

    def roll_out(round_: int) -> Made:
        trainer.rollouts.stream = Stream(problems[8 * round_ : 8 * round_ + 8], seed=0)
        groups = trainer.rollouts.collect(round_, np.random.default_rng(round_))
        trainer.rollouts.sampler.sleep()
        trainer.rollouts.exploration.observe(groups, round_)
        metrics = rollout_metrics(groups)
        return Made(int(metrics["tokens"]), int(metrics.get("corrected_tokens", 0)))

    return roll_out


def intervention(arguments: argparse.Namespace, resources: ExitStack) -> dict[str, Contender]:
    common = workloads.smollm_after_sft(arguments.data), workloads.problems_of(arguments.data, "mawps"), resources
    return {
        "plain": explorer(*common, method="grpo", max_new_tokens=48),
        "intervention": explorer(*common, method="mintrl", max_new_tokens=48),
    }


def mentor(arguments: argparse.Namespace, resources: ExitStack) -> dict[str, Contender]:
    common = workloads.smollm(), workloads.problems_of(arguments.data, "gsm8k"), resources
    taught = {"max_new_tokens": 64, "teacher": TEACHER}
    return {
        "mintrl": explorer(*common, method="mintrl", explore={"judge": "llm"}, **taught),
        "mintrl-teacher": explorer(*common, method="mintrl", explore={"judge": "teacher", "minimal": True}, **taught),
        "mentor": explorer(*common, method="mentor", **taught),
    }


def main() -> None:
    races = {"engines": engines, "intervention": intervention, "mentor": mentor}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=workloads.DATA)
    parser.add_argument("--only", choices=races)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--vllm", metavar="PYTHON", help="an interpreter that has vLLM")
    parser.add_argument("--vllm-arguments", type=json.loads, default=[], metavar="JSON", help="a list, for its server")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    quieten_dependencies()
    results = {}
    for name in [arguments.only] if arguments.only else races:
        with ExitStack() as resources:
            results[name] = race(races[name](arguments, resources), arguments.repeats)
    print(json.dumps(results, indent=None if arguments.json else 2))


if __name__ == "__main__":
    main()
