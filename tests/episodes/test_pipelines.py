"""Both kinds of episode through every stage, to a registered model."""

import base64
import io
import json
from pathlib import Path

import acting
import mlflow
import numpy as np
import pytest
import tickets
import torch
from inprocess import InProcess
from PIL import Image

from nudgeflow.config.actions import ActionCodec, ActionModel
from nudgeflow.config.environment import GymEnvironment
from nudgeflow.data.demonstrations.files import write_demonstrations
from nudgeflow.envs.gridworld import Gridworld
from nudgeflow.envs.gym import make_environment
from nudgeflow.models.frame import to_png
from nudgeflow.sampling import Request, open_engine
from nudgeflow.system.files import read_json, read_json_lines


def registered(shell):
    mlflow.set_tracking_uri(shell.tracking_uri)
    with shell.inside():
        return mlflow.pyfunc.load_model("models:/nudgeflow/1")


def exported(shell):
    shell("nudgeflow", "export", "../exported", "--version", 1)
    return shell.root.parent / "exported"


def check_against_plain_transformers(shell, folder, instruction, pixels):
    """Returns the action that the registered model gives, which must be the one that we sample."""
    model = ActionModel(name=str(folder), codec=ActionCodec(**read_json(folder / "action_codec.json")["codec"]))
    engine = open_engine(model, acting.job(folder).compute, frozenset())
    prompt, frame = engine.network.chat.observe(instruction, pixels)
    [done] = engine.generate([Request(prompt, model.codec.length, 0, frame=frame)], 0)
    expected = acting.plain_logprobs(folder, instruction, pixels, done.tokens)
    torch.testing.assert_close(torch.tensor(done.logprobs), expected, atol=1e-3, rtol=0)
    inputs = [
        {"image": image, "instruction": instruction} for image in (pixels, base64.b64encode(to_png(pixels)).decode())
    ]
    first, second = registered(shell).predict(inputs)
    assert first == second == pytest.approx(engine.network.chat.actions(done.tokens)[0])
    return first


def test_gridworld_goes_from_demonstrations_to_a_registered_policy(tmp_path):
    shell = InProcess.init(tmp_path / "grid", "gridworld")
    small = [
        "sample_data.rows=60",
        "sft.epochs=2",
        "rl.warm_start.epochs=1",
        "rl.phases.0.steps=1",
        "rl.prompts_per_step=8",
    ]
    small += ["environment.evaluation_seeds=30", "environment.max_steps=5", "environment.training_seeds=50"]
    run = shell.run(*small, "environment.shifts={language: {instruction: 'now {instruction}'}}")
    assert [stage["name"] for stage in run["stages"]][3:6] == ["warm-start", "sft", "rl:guided"]
    language = run["evaluation"]["language"]
    assert (language["metric"], language["distribution"], language["models"]["final"]["problems"]) == (
        "success rate",
        "out",
        30,
    )

    report = Path(run["report"]).read_text()
    films = report.split('src="data:image/png;base64,')[1:]
    assert len(films) == 3 * 6 * 2 and "<figcaption>now " in report
    assert max(Image.open(io.BytesIO(base64.b64decode(each.partition('"')[0]))).n_frames for each in films) > 1

    seen, _ = Gridworld().reset(seed=5)
    assert check_against_plain_transformers(shell, exported(shell), seen["instruction"], seen["image"]) in range(4)
    assert "does not chat" in shell("nudgeflow", "serve", "--version", "1", status=2).stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        {"name": "builtin:vision"},
        {
            "name": "HuggingFaceTB/SmolVLM-256M-Instruct",
            "lora": {"rank": 4},
            "processor_options": {"do_image_splitting": False, "image_seq_len": 1}
            | {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 64}},
        },
    ],
    ids=["tiny", "SmolVLM"],
)
def test_a_mujoco_arm_with_seven_token_actions_is_cloned_trained_and_exported(model, tmp_path):
    """The demonstrations only push each joint back to rest: this tests the path, and not the skill."""
    environment = {"kind": "gymnasium", "id": "Pusher-v5", "options": {"width": 64, "height": 64}, "max_steps": 2}
    environment |= {"instruction": "push the cylinder to the goal", "evaluation_seeds": 2, "training_seeds": 8}
    env, steps = make_environment(GymEnvironment(**environment), {}), []
    for episode in range(4):
        state, _ = env.reset(seed=episode)
        for step in range(3):
            action = np.clip(env.np_random.normal(size=7) - state[:7], -2, 2)
            steps.append(
                {
                    "episode": episode,
                    "step": step,
                    "instruction": environment["instruction"],
                    "image": (pixels := env.render()),
                    "action": action,
                }
            )
            state = env.step(action)[0]
    env.close()
    write_demonstrations(tmp_path / "pusher.parquet", steps)

    shell = InProcess.init(tmp_path / "arm")
    del shell.environment["HF_HUB_OFFLINE"]
    phase = {
        "method": "refkl",
        "steps": 2,
        "prompts_per_step": 2,
        "group_size": 1,
        "updates_per_step": 1,
        "learning_rate": 1e-4,
    }
    params = {
        "model": model,
        "compute": {"precision": "float32"},
        "data": {"train": "pusher"},
        "environment": environment,
    }
    params |= {"sft": {"batch_size": 6}, "rl": {"phases": [phase]}, "export": {"ship": "last"}}
    (shell.root / "params.yaml").write_text(json.dumps(params))
    shell("nudgeflow", "data", "add", "pusher", tmp_path / "pusher.parquet")
    run = shell.run()
    assert run["shipped"] == "rl:refkl"
    [rollouts] = shell.root.glob(".nudgeflow/stages/rl-refkl/*/rollouts.jsonl")
    assert all(row["reward"] < 0 for row in read_json_lines(rollouts))  # Pusher's own reward, a distance
    assert len(check_against_plain_transformers(shell, exported(shell), environment["instruction"], pixels)) == 7


@pytest.mark.slow
def test_the_tools_recipe_gains_by_its_tool_and_is_served_with_openai_tool_calls(tmp_path):
    shell = InProcess.init(tmp_path / "tools", "tools")
    run = shell.run()
    scores = {name: figures["score"] for name, figures in run["evaluation"]["holdout"]["models"].items()}
    assert run["gate"]["decision"] == "promoted" and scores["final"] > scores["sft"] + 0.15
    assert 'class="environment"' in Path(run["report"]).read_text()
    withheld = shell.json("evaluate", "champion", "--on", "holdout", "--set", "environment.withhold=true")
    assert withheld["sets"]["holdout"]["champion"]["score"] < scores["sft"] + 0.02

    tools = [{"type": "function", "function": {"name": "calculator", "parameters": {"type": "object"}}}]
    with tickets.served(shell) as client:
        asked = {"model": "nudgeflow", "messages": [{"role": "user", "content": "321*45"}], "tools": tools}
        [choice] = client.chat.completions.create(**asked, max_tokens=100).choices
    [called] = choice.message.tool_calls
    assert (called.function.name, json.loads(called.function.arguments)) == ("calculator", {"expression": "321*45"})
