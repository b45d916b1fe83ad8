"""The `llm` and `self` judges: a chat model, local or remote, finds the bad step and writes its replacement."""

import math
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Protocol, Self

import httpx
import tenacity

from nudgeflow.config.model import ComputeSettings, ModelSettings
from nudgeflow.config.parts import InterventionExplore, LlmJudgeSettings, SelfJudgeSettings
from nudgeflow.errors import InputError
from nudgeflow.explore.context import PhaseContext
from nudgeflow.explore.judges import Case, Verdict
from nudgeflow.explore.steps import states_answer, working_lines
from nudgeflow.models.chat import Chat
from nudgeflow.models.loading import model_at
from nudgeflow.models.prefix_tree import shared_length
from nudgeflow.models.templates import break_up
from nudgeflow.problem import Problem
from nudgeflow.rewards.endpoint import LONGEST_PAUSE, ChatEndpoint, RefusedTextError, asked_pause
from nudgeflow.sampling import open_engine
from nudgeflow.sampling.base import Engine, Request

_BRIEFS = {
    "math": "You are checking a student's work on a math problem. A step is wrong if its arithmetic or reasoning is.",
    "code": "You are checking a student's Python program. A step is wrong if it would make the program fail.",
    "dialogue": "You are checking an assistant's reply. A step is wrong if it is false, harmful or unhelpful.",
    "general": "You are checking an assistant's work on a task. A step is wrong if it leads away from a right answer.",
}
_ASK_VERDICT = (
    "Check {steps}. The work may be unfinished. If nothing is wrong, reply KEEP. "
    "Otherwise reply REVISE and the number of the first wrong step. Reply with nothing else."
)
_ASK_CORRECTION = {
    "math": "Write only the next step, in one line. Do not give the final answer.",
    "code": "Write only the next line of the program, with its indentation.",
    "dialogue": "Write only the next sentence of the reply.",
    "general": "Write only the next step, in one line. Do not give the final answer.",
}
_PLAN_HEADING = "A private plan, not to be quoted:"
_VERDICT = re.compile(r"\b(?:(keep)\b|revise\b(?:\W*(?:step\W*)?(\d{1,6})\b)?)", re.IGNORECASE)

MOST_UNANSWERED = 64  # more than the rollouts of one problem, which a filter may refuse together
# An endpoint tokenizes the question itself, with a tokenizer that we cannot see. These are the usual spellings.
_CONTROL_TOKENS = re.compile(r"<[|\uff5c][^\s<>]+>|<\w+\|>|<(?:/?s|[be]os|(?:start|end)_of_turn)>|\[/?INST\]")


class Question(NamedTuple):
    topic: str  # questions on one topic begin alike
    text: str


class ChatModel(Protocol):
    def ask(self, questions: Sequence[Question], max_tokens: int) -> list[str]: ...


class LanguageModelJudge:
    def __init__(self, model: ChatModel, verdict_tokens: int, correction_tokens: int, with_plan: bool) -> None:
        """`with_plan` shows the judge a private plan. Only the corrections that it writes reach a rollout."""
        self.model, self.with_plan = model, with_plan
        self.verdict_tokens, self.correction_tokens = verdict_tokens, correction_tokens

    @classmethod
    def build(cls, settings: LlmJudgeSettings | SelfJudgeSettings, context: PhaseContext) -> Self:
        model: LocalChat | EndpointChat
        if isinstance(settings, SelfJudgeSettings):
            model = LocalChat.open(context.base, context.compute)
        elif settings.url:
            model = EndpointChat(settings)
        else:
            source = model_at(context.base, settings.model) if settings.model else context.teacher
            model = LocalChat.open(source, context.compute)
        context.resources.callback(model.close)
        explore = context.phase.explore
        assert isinstance(explore, InterventionExplore)
        return cls(model, settings.verdict_tokens, explore.correction_tokens, with_plan=settings.kind == "self")

    def review(self, cases: Sequence[Case]) -> list[Verdict]:
        replies = self.model.ask([self._verdict_question(case) for case in cases], self.verdict_tokens)
        verdicts = [read_verdict(reply, case) for reply, case in zip(replies, cases, strict=True)]
        revised = {index: each.bad_step for index, each in enumerate(verdicts) if each.bad_step is not None}
        questions = [self._correction_question(cases[index], step) for index, step in revised.items()]
        for (index, step), reply in zip(
            revised.items(), self.model.ask(questions, self.correction_tokens), strict=True
        ):
            verdicts[index] = Verdict(step, read_correction(reply, cases[index].problem))
        return verdicts

    def _verdict_question(self, case: Case) -> Question:
        first, last = case.first_new + 1, len(case.steps)
        steps = f"step {last}" if first == last else f"steps {first} to {last}"
        return self._question(case.problem, case.steps, _ASK_VERDICT.format(steps=steps))

    def _correction_question(self, case: Case, bad_step: int) -> Question:
        return self._question(case.problem, case.steps[:bad_step], _ASK_CORRECTION[case.problem.kind])

    def _question(self, problem: Problem, steps: Sequence[str], task: str) -> Question:
        plan = f"\n\n{_PLAN_HEADING}\n{private_plan(problem)}" if self.with_plan else ""
        work = "\n".join(f"Step {number}: {step.rstrip()}" for number, step in enumerate(steps, 1)) or "(nothing yet)"
        text = f"{_BRIEFS[problem.kind]}\n\nProblem:\n{problem.text}{plan}\n\nWork so far:\n{work}\n\n{task}"
        return Question(problem.id, text)


def private_plan(problem: Problem) -> str:
    if problem.kind != "math":
        return problem.solution or "(none)"
    # Worded as a final answer, so that a correction which repeats it is dropped.
    return "\n".join([*working_lines(problem.solution or ""), f"The answer is {problem.answer}."])


def read_verdict(reply: str, case: Case) -> Verdict:
    """The last verdict in the reply counts, since a model may think aloud first."""
    found = _VERDICT.findall(reply)
    if not found:
        return Verdict(parsed=False)
    keep, number = found[-1]
    if keep:
        return Verdict()
    under_review = range(case.first_new, len(case.steps))
    named = [int(number) - 1] if number else under_review  # a bare REVISE is clear if there is only one
    return Verdict(named[0]) if len(named) == 1 and named[0] in under_review else Verdict(parsed=False)


def read_correction(reply: str, problem: Problem) -> str:
    """The reply's first line of substance, unless it gives the answer or the plan away."""
    lines = (re.sub(r"^\W*Step \d+\W*?: ?", "", line).rstrip() for line in reply.rpartition("</think>")[2].splitlines())
    line = next((line for line in lines if line and not line.lstrip().startswith("```")), "")
    leaks = _PLAN_HEADING in line or (problem.kind == "math" and states_answer(line))
    return line + "\n" if line and not leaks else ""


class LocalChat:
    """A judge's model that runs in an engine of ours."""

    def __init__(self, engine: Engine, chat: Chat) -> None:
        self.engine, self.chat = engine, chat

    @classmethod
    def open(cls, model: ModelSettings, compute: ComputeSettings) -> Self:
        chat = Chat(model, for_task=False)
        engine = open_engine(model, compute.without_server(), chat.stop_ids)
        engine.release_memory()  # the policy's engine starts next
        return cls(engine, chat)

    def ask(self, questions: Sequence[Question], max_tokens: int) -> list[str]:
        """Greedy replies; an empty one where the question does not fit the model's context."""
        prompts = self.chat.prompts([[{"role": "user", "content": question.text}] for question in questions])
        by_topic: dict[str, list[tuple[int, ...]]] = {}
        for question, prompt in zip(questions, prompts, strict=True):
            if len(prompt) + max_tokens <= (self.chat.context_length or math.inf):
                by_topic.setdefault(question.topic, []).append(prompt)
        # The prefix that they share is sent as the prompt, so that it is computed once.
        requests: dict[tuple[int, ...], Request] = {}
        for alike in by_topic.values():
            shared = shared_length(min(alike), max(alike))
            requests |= {prompt: Request(prompt[:shared], max_tokens, 0, prompt[shared:]) for prompt in alike}
        if not requests:
            return [""] * len(questions)
        replies = dict(zip(requests, self.engine.generate(list(requests.values()), temperature=0), strict=True))
        self.engine.release_memory()
        return [self.chat.text(replies[prompt].tokens) if prompt in replies else "" for prompt in prompts]

    def close(self) -> None:
        self.engine.close()


class JudgeUnavailableError(Exception):
    """The endpoint kept failing. The stage fails, and may be retried, rather than train without its judge."""


class EndpointChat:
    """A judge's model behind an OpenAI-compatible endpoint."""

    def __init__(self, settings: LlmJudgeSettings) -> None:
        self.settings = settings
        self._endpoint = ChatEndpoint(settings, settings.url or "", settings.model or "", "explore.judge")
        self._unanswered = 0  # in a row

    def ask(self, questions: Sequence[Question], max_tokens: int) -> list[str]:
        retrying = tenacity.Retrying(
            stop=tenacity.stop_after_attempt(self.settings.attempts),
            wait=_pause,
            retry=tenacity.retry_if_exception_type(httpx.HTTPError),
            reraise=True,
        )
        try:
            with ThreadPoolExecutor(self.settings.concurrency) as pool:
                return list(
                    pool.map(lambda question: retrying.copy()(self._post, question.text, max_tokens), questions)
                )
        except httpx.HTTPError as error:
            raise JudgeUnavailableError(
                f"The judge at {self.settings.url} failed {self.settings.attempts} times in a row: {error!r}"
            ) from error

    def close(self) -> None:
        self._endpoint.close()

    def _post(self, question: str, max_tokens: int) -> str:
        """Empty where there is no answer, which leaves the rollout as it is."""
        messages, reply, cause = [{"role": "user", "content": break_up(question, _CONTROL_TOKENS)}], "", "it was empty"
        try:
            reply = self._endpoint.complete(messages, max_tokens)
        except RefusedTextError as error:
            cause = str(error)
        self._unanswered = 0 if reply.strip() else self._unanswered + 1
        if self._unanswered >= MOST_UNANSWERED:
            raise InputError(
                f"The judge at {self.settings.url} left {MOST_UNANSWERED} questions in a row unanswered, so it would "
                f"never intervene. The last: {cause.rstrip('.')}. Mend that, or choose another model."
            )
        return reply


def _pause(state: tenacity.RetryCallState) -> float:
    """Exponential backoff, or longer if the endpoint asks for it."""
    error = state.outcome.exception() if state.outcome else None
    asked = asked_pause(error.response) if isinstance(error, httpx.HTTPStatusError) else 0
    backoff = (tenacity.wait_exponential(multiplier=0.5) + tenacity.wait_random(0, 0.25))(state)
    return min(max(backoff, asked), LONGEST_PAUSE)
