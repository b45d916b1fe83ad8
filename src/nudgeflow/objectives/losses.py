"""The policy losses: PPO's family, NFPO and DPPO, TIC-GRPO, MInTRL's regression, nudge, imitation and DPO."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from nudgeflow.config.parts import (
    ClipLoss,
    CustomLoss,
    DpoLoss,
    DppoLoss,
    FipoLoss,
    GspoLoss,
    ImitationLoss,
    Loss,
    NfpoLoss,
    NudgeLoss,
    Reduction,
    RegressionLoss,
    TicLoss,
)
from nudgeflow.errors import InputError
from nudgeflow.objectives import Averaging, LossInputs, LossOutput, Totals
from nudgeflow.objectives.advantages import discounted_sums
from nudgeflow.objectives.guidance import distill_loss
from nudgeflow.objectives.ratings import log_complement
from nudgeflow.system.plugins import load_plugin

LossFunction = Callable[[LossInputs], LossOutput]


def clipped_surrogate(
    ratio: Tensor, advantage: Tensor, low: float, high: float, dual_clip: float | None = None
) -> tuple[Tensor, Tensor]:
    """max(-A ratio, -A clip(ratio)), and where the clip removed the gradient."""
    bounded = torch.where(advantage >= 0, ratio.clamp(max=1 + high), ratio.clamp(1 - low, dual_clip))
    return -advantage * bounded, (bounded != ratio) & (advantage != 0)


def clip_loss(batch: LossInputs, settings: ClipLoss) -> LossOutput:
    """PPO's clipped loss on each token, as in GRPO, Dr. GRPO and DAPO."""
    losses_BT, clipped_BT = clipped_surrogate(
        batch.ratio_BT, batch.advantages_BT, settings.clip_low, settings.clip_high, settings.dual_clip
    )
    return LossOutput(batch.reduce(losses_BT, settings.reduction), {"clipped_share": clipped_BT[batch.mask_BT]})


def gspo_loss(batch: LossInputs, settings: GspoLoss) -> LossOutput:
    """GSPO: the clipped loss on one ratio for each response, the geometric mean of its tokens'."""
    ratio_B = (batch.log_ratio_BT.sum(1) / batch.lengths_B).clamp(max=10).exp()
    losses_B, clipped_B = clipped_surrogate(ratio_B, batch.advantages_B, settings.clip_low, settings.clip_high)
    return LossOutput(losses_B.sum() / batch.totals.responses, {"clipped_share": clipped_B})


def fipo_loss(batch: LossInputs, settings: FipoLoss) -> LossOutput:
    """FIPO: the clipped loss, with each token weighted by how the probabilities of later tokens have changed."""
    log_ratio_BT, negative_BT = batch.log_ratio_BT.detach().clamp(-20, 20), batch.advantages_BT < 0
    extreme_BT = log_ratio_BT > math.log(settings.dual_clip)
    future_BT = discounted_sums(torch.where(extreme_BT, 0.0, log_ratio_BT), 2 ** (-1 / settings.half_life))
    weight_BT = future_BT.exp().clamp(0.8 if settings.two_sided else 1.0, 1.2)
    weight_BT = torch.where(negative_BT & (log_ratio_BT > math.log(10)), weight_BT.clamp(0.8, 1.0), weight_BT)
    losses_BT, clipped_BT = clipped_surrogate(
        batch.ratio_BT, batch.advantages_BT * weight_BT, settings.clip_low, settings.clip_high, settings.dual_clip
    )
    dropped_B = (negative_BT & extreme_BT).sum(1) > 1
    return LossOutput(
        batch.reduce(losses_BT * ~dropped_B[:, None], "token"),
        {
            "clipped_share": clipped_BT[batch.mask_BT],
            "future_weight": weight_BT[batch.mask_BT],
            "dropped_share": dropped_B,
        },
    )


def trust_mask(batch: LossInputs, divergence: str, delta: float) -> Tensor:
    """False where a token's probability has already moved by more than `delta`, in the advantage's direction."""
    new, old = batch.logprobs_BT.detach().exp(), batch.old_logprobs_BT.exp()
    if divergence == "tv":
        distance = (new - old).abs()
    else:
        rest_new, rest_old = (1 - new).clamp(min=1e-7), (1 - old).clamp(min=1e-7)
        distance = -old * batch.log_ratio_BT.detach() + rest_old * (rest_old / rest_new).log()
    outward = torch.where(batch.advantages_BT > 0, new > old, new < old)
    return ~(outward & (distance > delta))


def dppo_loss(batch: LossInputs, settings: DppoLoss) -> LossOutput:
    """DPPO: in place of a clip, tokens that have left the trust region are masked."""
    ratio_BT = batch.ratio_BT.detach().clamp(max=settings.ratio_cap)
    trusted_BT = trust_mask(batch, settings.divergence, settings.delta)
    losses_BT = -batch.advantages_BT * ratio_BT * trusted_BT * batch.logprobs_BT
    return LossOutput(batch.reduce(losses_BT, settings.reduction), {"masked_share": ~trusted_BT[batch.mask_BT]})


def forward_trace(log_ratio_BT: Tensor, settings: NfpoLoss) -> Tensor:
    """At each token, the clipped product of the next N - 1 clipped ratios."""
    bound, length = math.log(settings.factor_clip), log_ratio_BT.shape[1]
    running_BT = log_ratio_BT.clamp(-bound, bound).cumsum(1)
    last_T = (torch.arange(length, device=running_BT.device) + settings.horizon - 1).clamp(max=length - 1)
    return (running_BT[:, last_T] - running_BT).exp().clamp(*settings.trace_clip)


def switches(weight_BT: Tensor, mask_BT: Tensor) -> Tensor:
    """For each pair of neighbouring tokens whose weights have both left 1, whether they lie on opposite sides of it."""
    side_BT = (weight_BT > 1.001).int() - (weight_BT < 0.999).int()
    agreement_BT = side_BT[:, 1:] * side_BT[:, :-1]
    return (agreement_BT < 0)[mask_BT[:, 1:] & (agreement_BT != 0)]


def nfpo_loss(batch: LossInputs, settings: NfpoLoss) -> LossOutput:
    """NFPO: DPPO's trust region, with each token's ratio multiplied by its forward trace."""
    log_ratio_BT = batch.log_ratio_BT.detach()
    ratio_BT, trace_BT = log_ratio_BT.clamp(-10, 10).exp(), forward_trace(log_ratio_BT, settings)
    trusted_BT = trust_mask(batch, settings.divergence, settings.delta)
    losses_BT = -batch.advantages_BT * ratio_BT * trace_BT * trusted_BT * batch.logprobs_BT
    low, high = settings.trace_clip
    return LossOutput(
        batch.reduce(losses_BT, settings.reduction),
        {
            "masked_share": ~trusted_BT[batch.mask_BT],
            "trace_clipped_share": ((trace_BT <= low) | (trace_BT >= high))[batch.mask_BT],
            "switch_frequency": switches(ratio_BT * trace_BT, batch.mask_BT),
            "ratio_switch_frequency": switches(ratio_BT, batch.mask_BT),
        },
    )


def tic_loss(batch: LossInputs, settings: TicLoss) -> LossOutput:
    """TIC-GRPO: one ratio for the whole response, capped from above. The settings also give its two ablations."""
    if settings.ratio == "trajectory":
        log_ratio, advantage = batch.log_ratio_BT.sum(1), batch.advantages_B
    else:
        log_ratio, advantage = batch.log_ratio_BT[batch.mask_BT], batch.advantages_BT[batch.mask_BT]
    # Capped before the exponential, which would overflow on a long response.
    cap = math.log1p(settings.clip_high) if settings.clip == "upper" else 20
    ratio = log_ratio.clamp(max=cap).exp()
    if settings.clip == "upper":
        losses, capped = -advantage * ratio, log_ratio > cap
    else:
        losses, capped = clipped_surrogate(ratio, advantage, settings.clip_low, settings.clip_high)
    return LossOutput(
        losses.sum() / batch.denominator(settings.reduction),
        {"capped_share": capped, "ratio_mean": ratio, "ratio_mean_square": ratio**2},
    )


def regression_loss(batch: LossInputs, settings: RegressionLoss) -> LossOutput:
    """MInTRL: regresses a response's scaled log-ratio on its advantage, with no importance weight."""
    anchored_BT = batch.corrected_BT & batch.mask_BT & (settings.anchor == "const")
    # Moving an anchor from the old log-probability to kappa adds this much to the response's advantage.
    lift_B = settings.beta * torch.where(anchored_BT, settings.kappa - batch.old_logprobs_BT, 0.0).sum(1)
    residual_B = settings.beta * batch.log_ratio_BT.sum(1) - lift_B - batch.advantages_B
    return LossOutput((residual_B**2).sum() / batch.totals.responses, {"anchor_lift": lift_B[anchored_BT.any(1)]})


def nudge_loss(batch: LossInputs, settings: NudgeLoss) -> LossOutput:
    """The clipped loss on the policy's own tokens. A judge's token, or one that it replaced, is learnt like a thumb.

    Unlike a policy gradient, that does not vanish where the policy is sure of the wrong token.
    """
    own_BT, _ = clipped_surrogate(batch.ratio_BT, batch.advantages_BT, ClipLoss().clip_low, ClipLoss().clip_high)
    chosen_BT = torch.where(batch.advantages_BT > 0, batch.logprobs_BT, log_complement(batch.logprobs_BT))
    judged_BT = -settings.weight * batch.advantages_BT.abs() * chosen_BT
    return LossOutput(batch.reduce(torch.where(batch.corrected_BT, judged_BT, own_BT), "token"))


def imitation_loss(batch: LossInputs, settings: ImitationLoss) -> LossOutput:
    """The negative log-likelihood of the rollouts that were kept, whose advantage is 1."""
    return LossOutput(batch.reduce(-batch.advantages_BT * batch.logprobs_BT, "token"))


def dpo_loss(logprobs_P2: Tensor, reference_P2: Tensor, settings: DpoLoss) -> LossOutput:
    """From the log-probabilities of each pair's chosen and rejected reply, summed over their tokens."""
    chosen_P, rejected_P = (settings.beta * (logprobs_P2 - reference_P2)).unbind(1)
    margins_P = chosen_P - rejected_P
    metrics = {"preference_margin": margins_P, "preference_accuracy": margins_P > 0}
    return LossOutput(
        -logsigmoid(margins_P).mean(), metrics | {"chosen_reward": chosen_P, "rejected_reward": rejected_P}
    )


LOSSES: dict[str, Callable[..., LossOutput]] = {
    "clip": clip_loss,
    "gspo": gspo_loss,
    "fipo": fipo_loss,
    "dppo": dppo_loss,
    "nfpo": nfpo_loss,
    "tic": tic_loss,
    "regression": regression_loss,
    "nudge": nudge_loss,
    "distill": distill_loss,
    "imitation": imitation_loss,
}


def loss_function(settings: Loss) -> LossFunction:
    if isinstance(settings, CustomLoss):
        return _custom_loss(settings)
    return partial(LOSSES[settings.kind], settings=settings)


def loss_reduction(settings: Loss, device: torch.device) -> Averaging:
    """How the loss averages over a step. Guidance averages alike, so that their ratio is the coefficient's alone."""
    if isinstance(settings, CustomLoss):
        with device:
            return _observed_reduction(_custom_loss(settings))
    if settings.kind == "regression":
        return "sum"
    return "sequence" if isinstance(settings, GspoLoss) else getattr(settings, "reduction", "token")


def _observed_reduction(loss: LossFunction) -> Reduction:
    """Call a user's loss on a small batch, and see which of the totals it divides by."""
    read = set()

    class WatchedTotals(Totals):
        def __getattribute__(self, name: str) -> Any:
            read.add(name)
            return super().__getattribute__(name)

    old_BT, mask_BT = torch.full((2, 4), -1.0), torch.ones(2, 4, dtype=torch.bool)
    advantages_BT = torch.tensor([[1.0] * 4, [-1.0] * 4])
    loss(LossInputs(old_BT.clone().requires_grad_(), old_BT, advantages_BT, mask_BT, ~mask_BT, WatchedTotals(2, 8, 8)))
    if "tokens" in read:
        return "token"
    return "max-length" if "max_length" in read else "sequence"


def _custom_loss(settings: CustomLoss) -> LossFunction:
    function = load_plugin(settings.path)
    try:
        inspect.signature(function).bind(None, **settings.options)
    except TypeError as error:
        raise InputError(f"The loss {settings.path} must take a batch and its options: {error}.") from error

    def checked(batch: LossInputs) -> LossOutput:
        result = function(batch, **settings.options)
        output = LossOutput(result) if isinstance(result, Tensor) else result
        if not isinstance(output, LossOutput) or output.loss.ndim or not output.loss.requires_grad:
            raise InputError(
                f"The loss {settings.path} must return one number that depends on batch.logprobs_BT, "
                "as a tensor or in a LossOutput. batch.reduce(losses, 'token') makes one."
            )
        return output

    return checked
