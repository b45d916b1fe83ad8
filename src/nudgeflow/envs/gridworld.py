"""The task of the `gridworld` recipe: fetch the named one of two objects in a MiniGrid room, seeing 3 by 3 cells."""

import zlib
from collections import deque
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from nudgeflow.system.plugins import import_extra

gymnasium = import_extra("gymnasium", "actions", "The gridworld")
minigrid_envs = import_extra("minigrid.envs", "actions", "The gridworld")

LEFT, RIGHT, FORWARD, PICK_UP = range(4)
HEADINGS = ((1, 0), (0, 1), (-1, 0), (0, -1))
WORDINGS = {
    "usual": ("get a {}", "go get a {}", "fetch a {}", "go fetch a {}", "you must fetch a {}"),
    "new": ("pick up the {}", "please bring the {}", "find the {}"),
}
HELD_OUT_EVERY = 5
TILE = 8


class Gridworld(gymnasium.Env):  # type: ignore[name-defined]
    """No held-out layout is a training one, even turned. `name_other` asks for the object that earns nothing."""

    def __init__(
        self,
        size: int = 5,
        layouts: Literal["training", "held-out"] = "training",
        wording: Literal["usual", "new"] = "usual",
        textured: bool = False,
        name_other: bool = False,
        objects: int = 2,
    ) -> None:
        self.room = minigrid_envs.FetchEnv(size=size, numObjs=objects, agent_view_size=3, max_steps=10**6)
        self.held_out, self.wordings, self.name_other = layouts == "held-out", WORDINGS[wording], name_other
        self.room.gen_obs = dict  # its own observation is not used, and would take half of each step
        self.texture = np.random.default_rng(0).integers(-40, 41, size=(3 * TILE, 3 * TILE, 3)) * textured
        self.action_space = gymnasium.spaces.Discrete(4)
        image = gymnasium.spaces.Box(0, 255, self.texture.shape, np.uint8)
        self.observation_space = gymnasium.spaces.Dict(image=image, instruction=gymnasium.spaces.Text(64))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        super().reset(seed=seed)
        while True:
            self.room.reset(seed=int(self.np_random.integers(2**31)))
            width, cells = self.room.width, enumerate(self.room.grid.grid)
            self.things = {
                (at % width, at // width): f"{it.color} {it.type}" for at, it in cells if it and it.can_pickup()
            }
            self.target = f"{self.room.targetColor} {self.room.targetType}"
            is_held_out = zlib.crc32(repr(self.layout()).encode()) % HELD_OUT_EVERY == 0
            if is_held_out == self.held_out and len(set(self.things.values())) == len(self.things) and self.plan():
                break
        named = next(name for name in self.things.values() if (name != self.target) == self.name_other)
        self.instruction = self.wordings[self.np_random.integers(len(self.wordings))].format(named)
        return self._observe(), {}

    def step(self, action: int) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        _, reward, terminated, _, _ = self.room.step(action)
        return self._observe(), float(reward > 0), terminated, False, {"success": reward > 0}

    def layout(self) -> tuple[Any, ...]:
        """Where the agent and the objects are, once the room is turned so that the agent faces east."""
        places = [tuple(map(int, self.room.agent_pos)), *self.things]
        for _ in range(self.room.agent_dir):
            places = [(y, self.room.width - 1 - x) for x, y in places]
        return places[0], *sorted(places[1:])

    def plan(self) -> list[int]:
        """The fewest actions that fetch the target; none if it is walled in."""
        start = (*map(int, self.room.agent_pos), int(self.room.agent_dir))
        waiting, seen = deque([(start, list[int]())]), {start}
        while waiting:
            (x, y, heading), path = waiting.popleft()
            ahead = (x + HEADINGS[heading][0], y + HEADINGS[heading][1])
            if self.things.get(ahead) == self.target:
                return [*path, PICK_UP]
            moves = {LEFT: (x, y, (heading - 1) % 4), RIGHT: (x, y, (heading + 1) % 4)}
            moves = ({} if self.room.grid.get(*ahead) else {FORWARD: (*ahead, heading)}) | moves
            waiting += [(state, [*path, action]) for action, state in moves.items() if state not in seen]
            seen.update(moves.values())
        return []

    def _observe(self) -> dict[str, Any]:
        image = (self.room.get_pov_render(TILE) + self.texture).clip(0, 255).astype(np.uint8)
        return {"image": image, "instruction": self.instruction}


def expert_steps(episodes: int, first_seed: int = 0, **options: Any) -> Iterator[dict[str, Any]]:
    """Rows of demonstrations. The expert sees the whole room."""
    env = Gridworld(**options)
    for episode in range(episodes):
        seen, _ = env.reset(seed=first_seed + episode)
        for step, action in enumerate(env.plan()):
            yield {"episode": episode, "seed": first_seed + episode, "step": step, **seen, "action": action}
            seen = env.step(action)[0]
