"""How likely a model finds each row's reference. On free text it shows gains that the overlap of wording cannot."""

from collections.abc import Sequence

import torch

from nudgeflow.algorithms.imitation import fits, reply_sample
from nudgeflow.config.model import ComputeSettings, ModelSettings
from nudgeflow.config.settings import Settings
from nudgeflow.models.chat import Chat
from nudgeflow.models.hardware import pick_hardware
from nudgeflow.models.prefix_tree import split_by_budget
from nudgeflow.models.scorer import Scorer
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import grader_name


def counts_likelihood(settings: Settings, problems: Sequence[Problem]) -> bool:
    """Only where resembling the references is all that the score asks, and where the model fits on one device."""
    engine, rewards = settings.compute.engine, settings.evaluation_rewards
    if settings.environment or settings.evaluation.pass_mark or engine.url or engine.tensor_parallel > 1:
        return False
    return all((each.solution or each.reply) and grader_name(rewards, each) == "chrf" for each in problems)


@torch.no_grad()
def reference_logprobs(
    model: ModelSettings, chat: Chat, compute: ComputeSettings, problems: Sequence[Problem]
) -> dict[str, float]:
    """By id, summed over each reference's tokens. A row that outgrows the model's context has none."""
    scorer, found = Scorer.frozen(model, hardware := pick_hardware(compute)), dict[str, float]()
    rows = [(each.id, reply_sample(chat, each.messages, each.taught_turn, each)) for each in problems]
    rows = [(key, sample) for key, sample in rows if fits(sample, chat)]
    network, samples = scorer.network, [sample for _, sample in rows]
    budget = compute.budget_on(hardware.device.type)
    for indices in split_by_budget(samples, budget, shared=network.takes_trees, alone_above=network.length_threshold):
        batch = [samples[index] for index in indices]
        logprobs = scorer(batch, 1.0).logprobs_S.split(list(map(len, batch)))
        found |= {rows[index][0]: float(each.sum()) for index, each in zip(indices, logprobs, strict=True)}
    return found
