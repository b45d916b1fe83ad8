"""Small environments and data for the tests of action policies."""

import base64
import json

import gymnasium
import numpy as np
import sums
import torch

from nudgeflow.config.actions import ActionCodec, ActionModel
from nudgeflow.config.environment import GymEnvironment
from nudgeflow.config.training import Phase
from nudgeflow.envs.gridworld import expert_steps
from nudgeflow.envs.gym import GymEnvs
from nudgeflow.models.frame import to_png
from nudgeflow.problem import Problem
from nudgeflow.training import PhaseInputs, train_rl

GRID = GymEnvironment(factory="nudgeflow.envs.gridworld:Gridworld", max_steps=6)
GRID_MODEL = ActionModel(name="builtin:vision", codec=ActionCodec(discrete=4))
ARM = GymEnvironment(factory="acting:Arm", instruction="find the ball", max_steps=5, chunk=2)
ARM_MODEL = ActionModel(name="builtin:vision", codec=ActionCodec(low=(-1,) * 3, high=(1,) * 3, bins=16, chunk=2))
SEEDS = [Problem(str(seed), f"seed {seed}", "general", columns={"seed": seed}) for seed in range(16)]


class Arm(gymnasium.Env):
    """Never ends by itself. Its image is larger than the model's, so the processor must resize it."""

    action_space = gymnasium.spaces.Box(-1, 1, (3,))
    observation_space = gymnasium.spaces.Box(0, 255, (30, 40, 3), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.integers(256, size=(30, 40, 3), dtype=np.uint8), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.reset()[0], float(action[0]), False, False, {}


def demonstrations(episodes):
    return [
        Problem(str(n), step["instruction"], "general", solution=json.dumps([step["action"]]), columns=_image(step))
        for n, step in enumerate(expert_steps(episodes))
    ]


def _image(step):
    return {"image": base64.b64encode(to_png(step["image"])).decode()}


def phase(method, steps=2, **settings):
    sizes = {"prompts_per_step": 8, "group_size": 1, "learning_rate": 1e-3, "updates_per_step": 2}
    return Phase(method=method, steps=steps, **sizes | settings)


def run_phase(job, phase, gym=GRID, **inputs):
    return train_rl(job, phase, SEEDS, None, PhaseInputs(env=GymEnvs(gym), demonstrations=demonstrations(5), **inputs))


def job(output, log=None, model=GRID_MODEL, **options):
    return sums.job(output, log, model, device="cpu", **options)


@torch.no_grad()
def plain_logprobs(folder, instruction, pixels, action_tokens):
    """With nothing of ours but the codec's file."""
    from PIL import Image
    from transformers import AutoModelForImageTextToText, AutoProcessor

    stored, processor = json.loads((folder / "action_codec.json").read_text()), AutoProcessor.from_pretrained(folder)
    text = stored["prompt"].replace("{instruction}", instruction)
    inputs = processor(text=[text], images=[[Image.fromarray(pixels)]], return_tensors="pt", add_special_tokens=False)
    inputs["input_ids"] = torch.cat([inputs["input_ids"], torch.tensor([action_tokens])], 1)
    del inputs["attention_mask"]
    logits = AutoModelForImageTextToText.from_pretrained(folder)(**inputs).logits[0, -len(action_tokens) - 1 : -1]
    columns = [stored["token_ids"].index(token) for token in action_tokens]
    return logits[:, stored["token_ids"]].log_softmax(-1)[range(len(columns)), columns]
