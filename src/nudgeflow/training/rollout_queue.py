"""The batch that was sampled ahead under `max_staleness`, in a form that a checkpoint can hold."""

from collections.abc import Sequence
from typing import Any

from pydantic import TypeAdapter

from nudgeflow.explore.episode import Episode, Group, Turn
from nudgeflow.problem import Problem

_TURNS = TypeAdapter(tuple[Turn, ...])


class RolloutQueue:
    """Holds one batch. It is written out only when a checkpoint asks for its state."""

    def __init__(self, problems: Sequence[Problem]) -> None:
        self._problems = problems
        self._groups: list[Group] | None = None
        self._state: dict[str, Any] = {}

    def put(self, groups: list[Group]) -> None:
        self._groups = groups

    def take(self) -> list[Group] | None:
        groups = self._groups
        if groups is None and "groups" in self._state:
            groups = [[self._episode(*each) for each in group] for group in self._state["groups"]]
        self._groups, self._state = None, {}
        return groups

    def state(self) -> dict[str, Any]:
        if self._groups is not None:
            places = {id(problem): place for place, problem in enumerate(self._problems)}
            self._state["groups"] = [
                [[places[id(each.problem)], _TURNS.dump_python(each.turns), each.assisted] for each in group]
                for group in self._groups
            ]
        return self._state

    def _episode(self, place: int, turns: Any, assisted: bool) -> Episode:
        return Episode(self._problems[place], _TURNS.validate_python(turns), assisted)
