"""Writes answers and feedback to the log, from a thread of its own."""

import asyncio
import logging
import sqlite3
import time
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from nudgeflow.feedback.log import TrafficLog
from nudgeflow.feedback.records import Answer, Feedback
from nudgeflow.problem import Message

log = logging.getLogger(__name__)

EXPIRY_SECONDS = 3600


class Recorder:
    def __init__(self, traffic: TrafficLog, keep_days: int) -> None:
        self._traffic, self._keep_days, self._thread = traffic, keep_days, ThreadPoolExecutor(1, "recorder")
        self._next_expiry, self._is_failing = 0.0, False

    async def conversation_of(self, user: str, messages: Sequence[Message]) -> str:
        """The recorded conversation that the messages continue, or a new one."""
        if all(message["role"] != "assistant" for message in messages):
            return uuid.uuid4().hex
        found = await asyncio.wrap_future(self._thread.submit(self._traffic.conversation_of, user, messages))
        return found or uuid.uuid4().hex

    async def record(self, answers: Sequence[Answer]) -> bool:
        """Returns whether it could. A full disk does not stop the answers."""
        try:
            await asyncio.wrap_future(self._thread.submit(self._add, answers))
        except (sqlite3.Error, OSError) as error:
            if not self._is_failing:
                log.error("Answers are not being recorded in %s: %s", self._traffic.path, error)
            self._is_failing = True
        else:
            self._is_failing = False
        return not self._is_failing

    async def add_feedback(self, feedback: Feedback) -> None:
        await asyncio.wrap_future(self._thread.submit(self._traffic.add, [], [feedback]))

    def close(self) -> None:
        self._thread.shutdown()
        self._traffic.close()

    def _add(self, answers: Sequence[Answer]) -> None:
        if time.monotonic() >= self._next_expiry:  # first, as it may make the room
            self._next_expiry = time.monotonic() + EXPIRY_SECONDS
            self._traffic.expire(self._keep_days)
        self._traffic.add(answers)
