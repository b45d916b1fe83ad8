"""An algorithm of your own: RLOO, whose baseline for an episode is the mean reward of the others in its group.

rl:
  phases:
    - method: grpo
      steps: 100
      advantage: examples.leave_one_out:LeaveOneOut
"""

from torch import Tensor

from nudgeflow.algorithms import Algorithm
from nudgeflow.explore.episode import Group


class LeaveOneOut(Algorithm):
    def score_group(self, rewards_G: Tensor, group: Group, step: int) -> Tensor:
        if len(group) == 1:  # the others could not be graded
            return rewards_G * 0
        return rewards_G - (rewards_G.sum() - rewards_G) / (len(group) - 1)
