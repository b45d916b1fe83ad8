"""The built-in engine a step at a time, for a server: requests join and leave while others are being answered."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from torch import Tensor

from nudgeflow.errors import InputError
from nudgeflow.sampling.base import Completion, Request
from nudgeflow.sampling.builtin.decoder import OFF_PATH, ROOT, Decoder, Lane, round_up, slots_needed
from nudgeflow.sampling.builtin.engine import BuiltinEngine
from nudgeflow.sampling.builtin.rows import Row, choose

WORTH_COPYING = 8  # tokens. Fewer are read again sooner
# With few rows a CPU waits for the weights, and a few more tokens in the pass cost little.
DRAFTING_ROWS, DRAFT_TOKENS = 4, 2


@dataclass(eq=False)
class Job:
    """One request. Its completion grows with each step."""

    row: Row
    temperature: float
    error: InputError | None = None  # its grammar failed, which ends this job alone

    @property
    def completion(self) -> Completion:
        return self.row.completion

    @property
    def is_over(self) -> bool:
        return self.row.is_over or self.error is not None


class _LanePerRow(Decoder):
    """Equal prompts need not wait for each other. What a prompt shares with a lane's last one is not read again."""

    def open(self, rows: int) -> None:
        self.forget()
        self.cache.open(rows, 1)
        self.lanes = {(index,): Lane(index) for index in range(rows)}
        self._place_rows(list(self.lanes.values()))

    def restart(self, row: int, context: Sequence[int]) -> None:
        lane, first = self.row_lanes[row], self.row_lanes[0]
        source = first if first.known(context) >= lane.known(context) + WORTH_COPYING else lane
        lane.children = dict(islice(source.children.items(), source.known(context)))  # its slots are one path, in order
        if source is not lane:  # typically the system prompt, for a lane's first request
            self.cache.copy_lanes([source.index], [lane.index], lane.slots)
        self.row_slots[row], self.row_lengths[row], self.depths_RP[row] = ROOT, 0, OFF_PATH

    def read_drafts(
        self, unread: Mapping[int, Sequence[int]], drafts: Mapping[int, Sequence[int]]
    ) -> tuple[Tensor, dict[int, Iterator[int]]]:
        """The logits, and for each row where they are: those before its draft, then those after each token of it."""
        counts = {row: 1 + len(draft) for row, draft in drafts.items()}
        additions = [[*unread[row], *draft] for row, draft in drafts.items()]
        features, nodes = self._append(list(drafts), additions, list(counts.values()))
        in_turn = iter(nodes)
        return self.network.head(features), {row: iter(list(islice(in_turn, count))) for row, count in counts.items()}

    def rewind(self, row: int, count: int) -> None:
        """Takes back a row's last tokens."""
        for _ in range(count):
            (self.row_slots[row], _token), slot = self.row_lanes[row].children.popitem()
            self.depths_RP[row, slot] = OFF_PATH
        self.row_lengths[row] -= count


class RunningBatch:
    """For one thread. It gives the tokens that `generate` would, and is of no use after `load_weights`."""

    def __init__(self, engine: BuiltinEngine, max_rows: int | None = None) -> None:
        self._engine, self._max_rows = engine, max_rows or engine.max_rows
        self._decoder = _LanePerRow(engine.network, engine.slot_budget)
        self._waiting = deque[Job]()
        self._live: dict[int, Job] = {}  # by the decoder's row
        self._unread: dict[int, Sequence[int]] = {}  # the tokens of each that the model has yet to read

    def __len__(self) -> int:
        return len(self._waiting) + len(self._live)

    def add(self, request: Request, temperature: float = 0.0) -> Job:
        if request.max_tokens < 1:
            raise InputError("A request must allow at least one token.")
        self._waiting.append(job := Job(self._engine.row(request), temperature))
        return job

    def cancel(self, job: Job) -> None:
        self._waiting = deque(each for each in self._waiting if each is not job)
        self._live = {index: each for index, each in self._live.items() if each is not job}

    def step(self) -> dict[Job, list[int]]:
        """The new tokens of each job that ran. A job that is over has left the batch."""
        if self._waiting and not self._engine.takes_tree(self._waiting[0].row.request):
            return self._whole_answers()
        with self._engine.inference():
            return self._next_tokens()

    def _next_tokens(self) -> dict[Job, list[int]]:
        """A draft is read with the last token. Where it is what the model chooses, one pass gives several tokens."""
        self._admit()
        if not self._live:
            return {}
        has_room = len(self._live) <= DRAFTING_ROWS and not self._decoder.graphs
        drafts = {index: deque(job.row.draft(DRAFT_TOKENS) if has_room else ()) for index, job in self._live.items()}
        logits, nodes = self._decoder.read_drafts(self._unread, drafts)
        new: dict[Job, list[int]] = {job: [] for job in self._live.values()}
        while nodes:
            for index, added in self._choose(logits, {index: next(each) for index, each in nodes.items()}):
                job, draft = self._live[index], drafts[index]
                new[job] += added
                if draft and added == [draft[0]] and not job.is_over:
                    draft.popleft()
                else:
                    self._decoder.rewind(index, len(draft))
                    self._unread[index] = added
                    del nodes[index]
        self._live = {index: job for index, job in self._live.items() if not job.is_over}
        return new

    def _choose(self, logits: Tensor, nodes: dict[int, int]) -> Iterator[tuple[int, list[int]]]:
        """Gives each of these rows its next token, and any that its grammar then forces."""
        for temperature in {self._live[index].temperature for index in nodes}:
            alike = {index: self._live[index] for index in nodes if self._live[index].temperature == temperature}
            chosen = choose(logits, [nodes[index] for index in alike], [job.row for job in alike.values()], temperature)
            for (index, job), token, logprob in zip(alike.items(), *chosen, strict=True):
                try:
                    added = [job.row.add(token, logprob), *job.row.add_forced()]
                except InputError as error:
                    job.error, added = error, []
                yield index, added

    def _admit(self) -> None:
        """In order. Where the cache needs another shape for the next request, the running ones finish first."""
        while self._waiting and self._engine.takes_tree(request := self._waiting[0].row.request):
            slots = max(slots_needed([job.row.request]) for job in (self._waiting[0], *self._live.values()))
            rows = max(1, min(self._max_rows, self._engine.slot_budget // round_up(slots)))
            if rows != len(self._decoder.lanes) and not self._live:
                self._decoder.open(rows)
            if rows != len(self._decoder.lanes) or rows == len(self._live):
                return
            index = min(set(range(rows)) - self._live.keys(), key=lambda row: self._decoder.row_lanes[row].index)
            self._decoder.restart(index, request.context)
            self._live[index], self._unread[index] = self._waiting.popleft(), request.context

    def _whole_answers(self) -> dict[Job, list[int]]:
        """A model that takes no prefix tree cannot be stopped between tokens."""
        temperature = self._waiting[0].temperature
        jobs = [job for job in self._waiting if not self._engine.takes_tree(job.row.request)]
        jobs = [job for job in jobs if job.temperature == temperature][: self._max_rows]
        self._waiting = deque(job for job in self._waiting if job not in jobs)
        try:
            completions = self._engine.generate([job.row.request for job in jobs], temperature)
        except InputError as error:
            for job in jobs:
                job.error = error
        else:
            for job, completion in zip(jobs, completions, strict=True):
                job.row.completion = completion
        return {job: job.completion.tokens for job in jobs}
