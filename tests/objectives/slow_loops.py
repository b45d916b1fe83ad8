"""The losses again, as loops over Python floats. They share no code with the library, and use no autograd."""

import copy
import math
from dataclasses import dataclass

import torch

from nudgeflow.objectives import LossInputs, Totals


@dataclass
class Response:
    now: list[float]
    old: list[float]
    advantage: float
    corrected: tuple[int, ...] = ()

    def __post_init__(self):
        self.frozen = list(self.now)  # the stop-gradient of `now`: finite differences leave it alone

    def __len__(self):
        return len(self.now)

    def ratio(self, t):
        return math.exp(self.now[t] - self.old[t])

    def frozen_ratio(self, t):
        return math.exp(self.frozen[t] - self.old[t])


def as_inputs(responses, max_length, padding=0.0, dtype=torch.float64, whole_step=None):
    width, step = max(map(len, responses)), whole_step or responses

    def grid(row_of, fill, dtype):
        return torch.tensor([row_of(each) + [fill] * (width - len(each)) for each in responses], dtype=dtype)

    return LossInputs(
        logprobs_BT=grid(lambda each: each.now, padding, dtype).requires_grad_(),
        old_logprobs_BT=grid(lambda each: each.old, padding / 3, dtype),
        advantages_BT=grid(lambda each: [each.advantage] * len(each), padding, dtype),
        mask_BT=grid(lambda each: [True] * len(each), False, torch.bool),
        corrected_BT=grid(lambda each: [t in each.corrected for t in range(len(each))], False, torch.bool),
        totals=Totals(len(step), sum(map(len, step)), max_length),
    )


def slope(loss, responses, row, t, step=1e-6):
    def moved(by):
        changed = copy.deepcopy(responses)
        changed[row].now[t] += by
        return loss(changed)

    return (moved(step) - moved(-step)) / (2 * step)


def clip(value, low, high):
    return min(max(value, low), high)


def reduce(term, responses, reduction, max_length):
    sums = [sum(term(each, t) for t in range(len(each))) for each in responses]
    if reduction == "sequence":
        return sum(total / len(each) for total, each in zip(sums, responses, strict=True)) / len(responses)
    return sum(sums) / (sum(map(len, responses)) if reduction == "token" else len(responses) * max_length)


def ppo(ratio, advantage, low, high, dual=None):
    term = max(-advantage * ratio, -advantage * clip(ratio, 1 - low, 1 + high))
    return min(term, -advantage * dual) if dual and advantage < 0 else term


def clip_loss(responses, s, max_length):
    def term(each, t):
        return ppo(each.ratio(t), each.advantage, s.clip_low, s.clip_high, s.dual_clip)

    return reduce(term, responses, s.reduction, max_length)


def gspo_loss(responses, s, max_length):
    total = 0.0
    for each in responses:
        ratio = math.exp((sum(each.now) - sum(each.old)) / len(each))
        total += ppo(ratio, each.advantage, s.clip_low, s.clip_high)
    return total / len(responses)


def trusted(each, t, s):
    p, m = math.exp(each.frozen[t]), math.exp(each.old[t])
    distance = abs(p - m) if s.divergence == "tv" else m * math.log(m / p) + (1 - m) * math.log((1 - m) / (1 - p))
    onward = (each.advantage > 0 and p > m) or (each.advantage < 0 and p < m)
    return not (onward and distance > s.delta)


def dppo_loss(responses, s, max_length):
    def term(each, t):
        return -each.advantage * min(each.frozen_ratio(t), s.ratio_cap) * trusted(each, t, s) * each.now[t]

    return reduce(term, responses, s.reduction, max_length)


def nfpo_loss(responses, s, max_length):
    def term(each, t):
        product = 1.0
        for j in range(t + 1, min(t + s.horizon, len(each))):
            product *= clip(each.frozen_ratio(j), 1 / s.factor_clip, s.factor_clip)
        leading = math.exp(clip(each.frozen[t] - each.old[t], -10, 10))
        return -each.advantage * leading * clip(product, *s.trace_clip) * trusted(each, t, s) * each.now[t]

    return reduce(term, responses, s.reduction, max_length)


def tic_loss(responses, s, max_length):
    total = 0.0
    for each in responses:
        ratios = [each.ratio(t) for t in range(len(each))]
        for ratio in [math.prod(ratios)] if s.ratio == "trajectory" else ratios:
            if s.clip == "upper":
                total += -each.advantage * min(ratio, 1 + s.clip_high)
            else:
                total += ppo(ratio, each.advantage, s.clip_low, s.clip_high)
    return total / (sum(map(len, responses)) if s.reduction == "token" else len(responses) * max_length)


def fipo_loss(responses, s, max_length):
    def term(each, t):
        ratios = [each.frozen_ratio(k) for k in range(len(each))]
        if each.advantage < 0 and sum(ratio > s.dual_clip for ratio in ratios) > 1:
            return 0.0
        future = 0.0
        for k in range(t, len(each)):
            if ratios[k] <= s.dual_clip:
                future += 2 ** (-(k - t) / s.half_life) * math.log(ratios[k])
        weight = clip(math.exp(future), 0.8 if s.two_sided else 1, 1.2)
        if each.advantage < 0 and ratios[t] > 10:
            weight = clip(weight, 0.8, 1)
        return ppo(each.ratio(t), each.advantage * weight, s.clip_low, s.clip_high, s.dual_clip)

    return reduce(term, responses, "token", max_length)


def regression_loss(responses, s, max_length):
    total = 0.0
    for each in responses:
        distance = 0.0
        for t in range(len(each)):
            distance += each.now[t] - (s.kappa if s.anchor == "const" and t in each.corrected else each.old[t])
        total += (s.beta * distance - each.advantage) ** 2
    return total / len(responses)


LOSSES = {
    "clip": clip_loss,
    "gspo": gspo_loss,
    "dppo": dppo_loss,
    "nfpo": nfpo_loss,
    "tic": tic_loss,
    "fipo": fipo_loss,
    "regression": regression_loss,
}
