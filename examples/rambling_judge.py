"""A judge of your own: it cuts at the first step that repeats an earlier one or runs on, and nudges the policy on.

rl:
  phases:
    - method: mintrl
      steps: 100
      explore:
        judge: {path: "examples.rambling_judge:RamblingJudge", options: {max_characters: 200}}
"""

from collections.abc import Sequence

from nudgeflow.explore.judges import Case, Verdict


class RamblingJudge:
    def __init__(self, max_characters: int = 300, nudge: str = "In short:\n") -> None:
        self.max_characters, self.nudge = max_characters, nudge

    def review(self, cases: Sequence[Case]) -> list[Verdict]:
        return [self._verdict(case) for case in cases]

    def _verdict(self, case: Case) -> Verdict:
        steps = [step.strip() for step in case.steps]
        for index in range(case.first_new, len(steps)):
            if steps[index] in steps[:index] or len(steps[index]) > self.max_characters:
                return Verdict(bad_step=index, correction=self.nudge)
        return Verdict()
