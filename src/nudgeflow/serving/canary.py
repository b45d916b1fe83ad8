"""Gives the challenger a random share of the conversations, and watches how they are rated."""

import time

from nudgeflow.evaluation.canary import LiveEvidence
from nudgeflow.feedback.log import TrafficLog
from nudgeflow.feedback.records import Assignment, trials_of
from nudgeflow.system.files import digest_value

REST = 20  # after reading a trial's ratings, it waits this many times as long as that took


class Canary:
    def __init__(self, share: float, traffic: TrafficLog, min_gain: float) -> None:
        """`traffic` is its own connection, for the thread that follows the aliases."""
        self.share, self._traffic, self._min_gain = share, traffic, min_gain
        self._read: tuple[str, int] = "", 0  # the trial, and the feedback in the log, that `_evidence` is of
        self._evidence, self._next_reading = LiveEvidence(), 0.0

    def assign(self, trial: str, conversation: str) -> Assignment:
        """The same for each turn of a conversation, and drawn anew for each trial."""
        coin = int(digest_value([trial, conversation])[:12], 16) / 16**12
        return Assignment(trial=trial, share=self.share, is_challenger=coin < self.share)

    def evidence(self, trial: str) -> LiveEvidence:
        """From the log, so that a restart forgets nothing, and several servers agree."""
        state, started = (trial, self._traffic.feedback_count()), time.monotonic()
        if trial != self._read[0] or (state != self._read and started >= self._next_reading):
            ratings = trials_of(self._traffic.rated_in(trial)).get(trial, [])
            self._read, self._evidence = state, LiveEvidence.of(ratings, self._min_gain)
            self._next_reading = time.monotonic() + REST * (time.monotonic() - started)
        return self._evidence

    def close(self) -> None:
        self._traffic.close()
