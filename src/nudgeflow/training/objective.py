"""The loss of an RL optimiser step: a phase's policy loss and guidance, over the examples that give a gradient."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from nudgeflow.config import parts
from nudgeflow.config.training import Phase
from nudgeflow.explore.rollout import Source
from nudgeflow.models.packing import Span
from nudgeflow.objectives import LossInputs, LossOutput, Totals, guidance
from nudgeflow.objectives.losses import loss_function, loss_reduction
from nudgeflow.objectives.mismatch import mismatch_weights, weigh_gradient
from nudgeflow.training.credit import Example
from nudgeflow.training.learner import Term, imitation
from nudgeflow.training.policy import Policy
from nudgeflow.training.scorer import Comparison, Scorer
from nudgeflow.training.sft import demonstrations
from nudgeflow.training.stream import Stream

_HINT = "{prompt}\n\nThis is known to be right:\n{reference}\n\nNow answer in your own words."


class Objective:
    def __init__(
        self, phase: Phase, policy: Policy, teacher: Scorer | None, reference: Scorer | None, worked: Stream | None
    ) -> None:
        self.phase, self.policy, self.teacher, self.reference, self.worked = phase, policy, teacher, reference, worked
        self.policy_loss = loss_function(phase.loss)
        guided = phase.guidance.kind != "none"
        self.reduction = loss_reduction(phase.loss, policy.hardware.device) if guided else "token"
        self.coefficient = 0.0

    def begin(self, step: int) -> None:
        self.coefficient = guidance.guidance_coefficient(self.phase.guidance, step, self.phase.steps)
        if not self.coefficient:
            self.reference = None  # the coefficient never rises again, so its memory can go

    def gives_gradient(self, example: Example, first_update: bool) -> bool:
        loss = self.phase.loss
        if example.advantages_T.any() or self.reference is not None or not self.phase.skip_zero_advantage:
            return True
        if isinstance(loss, parts.RegressionLoss):  # it also pulls a log-ratio back to zero
            return not first_update or (example.corrected and loss.anchor == "const")
        return not loss.scales_with_advantage if isinstance(loss, parts.CustomLoss) else loss.kind == "distill"

    def terms(self, everything: Sequence[Example], useful: Sequence[Example]) -> list[Term]:
        """Skipped examples count in the denominators, so that skipping them changes nothing."""
        totals = Totals(len(everything), sum(len(each.span) for each in everything), self.phase.max_new_tokens)
        terms = [Term([each.span for each in useful], lambda chosen: self._loss([useful[i] for i in chosen], totals))]
        if isinstance(self.phase.guidance, parts.DataBcGuidance) and self.worked and self.coefficient:
            spans = demonstrations(self.worked.take(self.phase.guidance.batch_size), self.policy.chat)
            # Demonstrations are a batch of their own, so their mean is scaled as the policy loss's mean is.
            mean_length = totals.tokens / totals.responses
            scale = {"sum": mean_length, "max-length": mean_length / totals.max_length}.get(self.reduction, 1)
            terms.append(imitation(self.policy, spans, self.coefficient * scale))
        return [term for term in terms if term.spans]

    def _loss(self, examples: list[Example], totals: Totals) -> LossOutput:
        spans, comparisons = [example.span for example in examples], self._comparisons(examples)
        scores = self.policy(spans, self.phase.temperature, list(comparisons.values()))
        divergences = dict(zip(comparisons, scores.divergences, strict=True))
        batch, diagnostics = self._loss_inputs(examples, totals, scores.logprobs_S, divergences.get("teacher"))
        output = self.policy_loss(batch)
        metrics = diagnostics | output.metrics | {"sampler_gap": diagnostics["sampler_gap"]}  # it guards the run
        if self.reference is None:
            return LossOutput(output.loss, metrics)
        kl_S = divergences.get("reference")
        if kl_S is None:
            kl_S = guidance.sampled_kl(scores.logprobs_S, self.reference(spans, self.phase.temperature).logprobs_S)
        loss = output.loss + self.coefficient * batch.reduce(_grid(kl_S, batch.mask_BT), self.reduction)
        return LossOutput(loss, metrics | {"reference_kl": kl_S})

    def _loss_inputs(
        self, examples: list[Example], totals: Totals, logprobs_S: Tensor, divergence_S: Tensor | None
    ) -> tuple[LossInputs, dict[str, Tensor]]:
        """What the policy loss receives, and the metrics that every loss shares."""
        lengths, device = [len(example.span) for example in examples], self.policy.hardware.device
        mask_BT = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).to(device)
        grid = partial(_grid, mask_BT=mask_BT)
        current_S = logprobs_S.detach()
        sampled_S = torch.cat([example.sampled_T for example in examples]).to(device)
        current = zip(examples, current_S.split(lengths), strict=True)
        old_S = torch.cat([now_T if each.old_T is None else each.old_T.to(device) for each, now_T in current])
        weights_S = mismatch_weights(old_S, sampled_S, self.phase.mismatch)
        sources = [source for each in examples for source in each.rollout.sources[each.rollout.replayed :]]
        batch = LossInputs(
            logprobs_BT=grid(weigh_gradient(logprobs_S, weights_S)),
            old_logprobs_BT=grid(old_S),
            advantages_BT=grid(torch.cat([example.advantages_T for example in examples])),
            mask_BT=mask_BT,
            corrected_BT=grid(torch.tensor([source is Source.CORRECTOR for source in sources])),
            totals=totals,
            divergence_BT=None if divergence_S is None else grid(weights_S * divergence_S),
        )
        drawn_S = ~sampled_S.isnan()  # not written by a judge
        log_ratio_S = (current_S - old_S)[drawn_S].clamp(-20, 20)
        return batch, {
            "approx_kl": log_ratio_S.expm1() - log_ratio_S,
            "sampler_gap": (current_S - sampled_S)[drawn_S].abs(),
            "mismatch_weight": weights_S,
        }

    def _comparisons(self, examples: list[Example]) -> dict[str, Comparison]:
        comparisons, loss = {}, self.phase.loss
        if isinstance(loss, parts.DistillLoss) and self.teacher:
            spans = [self._with_solution(each) if loss.show_solution else each.span for each in examples]
            divergence = partial(guidance.jensen_shannon, teacher_share=loss.teacher_share)
            comparisons["teacher"] = Comparison(self.teacher, spans, divergence)
        if isinstance(self.phase.guidance, parts.RefKlGuidance) and self.reference:
            comparisons["reference"] = Comparison(
                self.reference, [each.span for each in examples], guidance.kl_divergence
            )
        return comparisons

    def _with_solution(self, example: Example) -> Span:
        """The response as OPSD's teacher sees it. Where there is nothing to show, or no room, as the policy does."""
        rollout, chat = example.rollout, self.policy.chat
        if not (known := rollout.problem.solution or rollout.problem.answer):
            return example.span
        *earlier, last = rollout.problem.messages
        hint = _HINT.format(prompt=last["content"], reference=known)
        [prompt] = chat.prompts([[*earlier, {"role": last["role"], "content": hint}]])
        if chat.context_length and len(prompt) + len(rollout.tokens) > chat.context_length:
            return example.span
        return Span((*prompt, *rollout.tokens), len(prompt) + rollout.replayed)


def _grid(flat_S: Tensor, mask_BT: Tensor) -> Tensor:
    """One row for each response, padded with zeros."""
    return flat_S.new_zeros(mask_BT.shape, device=mask_BT.device).masked_scatter(mask_BT, flat_S.to(mask_BT.device))
