"""An environment of two turns, as a user would write it: greet, then repeat the letter that the reply shows."""

import asyncio
import random

from nudgeflow.envs import Step
from nudgeflow.rewards.base import Grade


class Echo:
    def __init__(self, chat):
        self.chat, self.shown = chat, False

    async def reset(self, problem, seed):
        self.letter = random.Random(seed).choice("xy")
        [self.prompt] = self.chat.prompts([problem.messages])
        return self.prompt

    async def step(self, action):
        await asyncio.sleep(random.random() / 1000)  # as a real one would, so the episodes finish in any order
        if self.shown:
            return Step(Grade.of("correct" if action.text == self.letter else "wrong"))
        self.shown = True
        return Step(Grade.of("wrong"), self.prompt + action.tokens + self.chat.continuation(self.letter))
