"""A conversation in which the policy calls tools until it answers. Its own ids are kept, and the tools' appended."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jsonschema

from nudgeflow.config.environment import ToolsEnvironment
from nudgeflow.envs import Action, Step, in_batches
from nudgeflow.envs.tools import Dropped, Reply, Session, Toolbox
from nudgeflow.models.chat import Chat, Tokens
from nudgeflow.models.tool_calls import tool_calls_of
from nudgeflow.problem import Message, Problem
from nudgeflow.rewards.base import ROUNDING, Grade, Grader, GraderOutageError

MIN_SAMPLE = 64  # episodes, of which the error limit is a share
MAX_CALLS = 16  # in one turn
UNREADABLE: Any = {"id": "123456789", "type": "function", "function": {"name": "unreadable", "arguments": {}}}


def opening_of(problem: Problem) -> list[Message]:
    """A row may be a whole transcript. The policy starts after the user's last message."""
    asked = max(place for place, each in enumerate(problem.messages) if each["role"] == "user" or not place)
    return problem.messages[: asked + 1]


def with_tools(problems: Sequence[Problem], toolbox: Toolbox) -> list[Problem]:
    """Demonstrations are shown the tools that the policy will have, unless they list their own."""
    return [each if each.tools else replace(each, tools=toolbox.schemas) for each in problems]


class ToolEnvs:
    """Makes episodes, and stops the run if too many are dropped. With `scoring`, every reward is from 0 to 1."""

    def __init__(
        self, settings: ToolsEnvironment, toolbox: Toolbox, grader: Grader, max_error_rate: float, scoring: bool = False
    ) -> None:
        self.settings, self.toolbox, self.grade, self.scoring = settings, toolbox, in_batches(grader), scoring
        self.concurrency, self.max_error_rate, self.counts = settings.concurrency, max_error_rate, Counter[str]()
        functions = [each["function"] for each in toolbox.schemas]
        self.checks = {each["name"]: jsonschema.Draft202012Validator(each["parameters"]) for each in functions}

    def __call__(self, chat: Chat) -> "ToolEpisode":
        self.counts["started"] += 1
        return ToolEpisode(self, chat)

    def drop(self, cause: Dropped) -> Step:
        self.counts["dropped"] += 1
        if self.counts["dropped"] > self.max_error_rate * max(self.counts["started"], MIN_SAMPLE):
            raise GraderOutageError(
                f"The environment failed in {self.counts['dropped']} of {self.counts['started']} episodes, more than "
                f"rewards.max_error_rate ({self.max_error_rate:g}) allows. Last: {cause}."
            )
        return Step(Grade.excuse("error", f"the environment failed: {cause}"))


class ToolEpisode:
    def __init__(self, envs: ToolEnvs, chat: Chat) -> None:
        self.envs, self.settings, self.chat, self.calls = envs, envs.settings, chat, tool_calls_of(chat)
        self.session: Session = envs.toolbox.session()
        self.tools = envs.toolbox.schemas
        self.turns, self.earned = 0, 0.0
        self.failure: Dropped | None = None

    async def reset(self, problem: Problem, seed: int) -> Tokens:
        *earlier, last = opening_of(problem)
        row = {**problem.meta, **problem.columns, "prompt": last["content"], "answer": problem.answer}
        try:
            if added := await self.session.reset(row, seed):
                last = {"role": last["role"], "content": f"{last['content']}\n\n{self._shown(added)}"}
        except Dropped as failure:
            self.failure = failure
        self.problem, self.messages = problem, [*earlier, last]
        [self.prompt] = self.chat.prompts([self.messages], [self.tools])
        return self.prompt

    async def step(self, action: Action) -> Step:
        try:
            if self.failure:
                raise self.failure
            return await self._step(action)
        except Dropped as failure:
            return self.envs.drop(failure)

    async def close(self) -> None:
        await self.session.close()

    async def _step(self, action: Action) -> Step:
        self.turns += 1
        try:
            turn, fault = self.calls.read(self.prompt, action.tokens), None
        except ValueError as error:
            turn = {"role": "assistant", "content": "", "tool_calls": [UNREADABLE]}
            fault = Reply(f"Error: the call cannot be read: {str(error).splitlines()[0][:200]}")
        if "tool_calls" not in turn:
            return await self._end(action.text)
        replies: list[Reply] = []
        for call in turn["tool_calls"]:
            if len(replies) == MAX_CALLS or (replies and replies[-1].done):
                fault = Reply("Error: not run.", done=replies[-1].done)
            replies.append(fault or await self._call(**call["function"]))
        self.earned += sum(reply.reward for reply in replies)
        texts = [self._shown(reply.text) for reply in replies]
        if replies[-1].done or self.turns == self.settings.max_turns or action.tokens[-1] not in self.chat.stop_ids:
            ending = await self._end(None)
            return replace(ending, feedback="\n".join(texts), truncated=not replies[-1].done)
        results: list[Message] = [
            {"role": "tool", "content": text, "name": call["function"]["name"], "tool_call_id": call["id"]}
            for text, call in zip(texts, turn["tool_calls"], strict=True)
        ]
        self.messages += [turn, *results]
        if (added := self.calls.results(turn, results, self.tools)) is not None:
            self.prompt += action.tokens + added
        else:  # the template rewrites earlier turns, so this turn is trained on by itself
            [self.prompt] = self.chat.prompts([self.messages], [self.tools])
        return Step(Grade.of("wrong"), self.prompt, feedback="\n".join(texts))

    async def _call(self, name: str, arguments: dict[str, Any]) -> Reply:
        if self.settings.withhold:
            return Reply("Error: the tool is not available.")
        if name not in self.envs.checks:
            return Reply(f"Error: there is no tool {name[:80]}. The tools are: {', '.join(self.envs.checks)}.")
        given = {key: value for key, value in arguments.items() if value is not None}
        if fault := next(self.envs.checks[name].iter_errors(given), None):
            return Reply(f"Error: {fault.message}.")
        return await self.session.call(name, arguments)

    async def _end(self, answer: str | None) -> Step:
        """The environment's reward if it gives one, and otherwise the grader's for the answer."""
        if (reward := await self.session.reward()) is None:
            return Step(
                Grade.of("wrong", "no answer") if answer is None else await self.envs.grade((self.problem, answer))
            )
        succeeded = self.earned + reward >= self.settings.success_reward - ROUNDING
        return Step(
            Grade("correct" if succeeded else "wrong", float(succeeded) if self.envs.scoring else self.earned + reward)
        )

    def _shown(self, output: str) -> str:
        most = self.settings.max_output_chars
        text = output if len(output) <= most else f"{output[:most]}\n(cut after {most} characters)"
        return self.calls.as_text(text.encode(errors="replace").decode())
