"""Samples the actions of an image-text model: a fixed number of tokens, from the action tokens alone."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch

from nudgeflow.config.actions import ActionModel
from nudgeflow.config.model import ComputeSettings
from nudgeflow.models.actions import ActionChat, VisionNetwork
from nudgeflow.models.hardware import pick_hardware
from nudgeflow.models.loading import load_model
from nudgeflow.models.network import tempered
from nudgeflow.sampling.base import Completion, Request, Weights
from nudgeflow.sampling.builtin import choice


class ActionEngine:
    def __init__(self, model: ActionModel, compute: ComputeSettings) -> None:
        hardware = pick_hardware(compute)
        loaded = load_model(model, hardware.dtype).to(hardware.device).requires_grad_(False)
        self.network, self.length = VisionNetwork(loaded, ActionChat(model)), model.codec.length
        self.exact, self.budget = hardware.dtype == torch.float32, 4 * compute.budget_on(hardware.device.type)

    @torch.no_grad()
    def generate(self, requests: Sequence[Request], temperature: float) -> list[Completion]:
        done: dict[Request, Completion] = {}
        # An action of several tokens is written behind its prompt, so there a batch has prompts of one length.
        by_length = sorted(requests, key=lambda each: len(each.prompt))
        for _, alike in groupby(by_length, key=lambda each: self.length > 1 and len(each.prompt)):
            waiting = list(alike)
            rows = max(1, self.budget // len(waiting[-1].prompt))
            for batch in (waiting[start : start + rows] for start in range(0, len(waiting), rows)):
                done.update(zip(batch, self._sample(batch, temperature), strict=True))
        return [done[request] for request in requests]

    @torch.no_grad()
    def load_weights(self, policy: Weights) -> None:
        own = self.network.model.state_dict()
        for name, tensor in policy.weights():
            own[name].copy_(tensor)

    def release_memory(self) -> None: ...

    def close(self) -> None:
        del self.network

    def _sample(self, batch: list[Request], temperature: float) -> list[Completion]:
        network, rows, completions = self.network, list(range(len(batch))), [Completion(finished=True) for _ in batch]
        frames: list[Any] = [each.frame for each in batch]
        features_BTH, cache = network.read([each.prompt for each in batch], frames, keep=self.length > 1)
        features_BH = features_BTH[rows, [len(each.prompt) - 1 for each in batch]]
        uniforms_BT = np.stack([choice.draw_uniforms(each) for each in batch]) if temperature else None
        for position in range(self.length):
            logprobs = tempered(network.head(features_BH), temperature)
            picked = choice.pick(logprobs, rows, None if uniforms_BT is None else uniforms_BT[:, position].tolist())
            for completion, column, logprob in zip(completions, *choice.read_back(logprobs, rows, picked), strict=True):
                completion.tokens.append(network.chat.action_ids[column])
                completion.logprobs.append(logprob)
            if position + 1 < self.length:
                features_BTH, cache = network.read_on(network.tensor([each.tokens[-1] for each in completions]), cache)
                features_BH = features_BTH[:, 0]
        return completions
