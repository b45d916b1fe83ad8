"""A loss of your own: REINFORCE under a capped importance weight, so that no token loses its gradient (CISPO).

rl:
  phases:
    - method: grpo
      steps: 100
      loss: {path: "examples.cispo_loss:cispo", options: {cap: 4}, scales_with_advantage: true}
"""

from nudgeflow.objectives import LossInputs, LossOutput


def cispo(batch: LossInputs, cap: float = 5.0) -> LossOutput:
    ratio_BT = batch.ratio_BT.detach()
    losses_BT = -batch.advantages_BT * ratio_BT.clamp(max=cap) * batch.logprobs_BT
    return LossOutput(batch.reduce(losses_BT, "token"), {"capped_share": (ratio_BT > cap)[batch.mask_BT]})
