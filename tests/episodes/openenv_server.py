"""Two real OpenEnv servers in one app: a game with an action of its own, and an environment that lists tools."""

import sys

import uvicorn
from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation


class Guess(Action):
    number: int


class Hint(Observation):
    hint: str


class Game(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, episode_id=None, secret=0, **_):
        self.secret = secret
        return Hint(hint="Guess my number.")

    def step(self, action, **_):
        found = action.number == self.secret
        return Hint(
            hint="yes" if found else "higher" if action.number < self.secret else "lower", done=found, reward=found
        )


class Shouting(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        tools = FastMCP("shouting")

        @tools.tool
        def shout(text: str) -> str:
            """Gives the text in capitals."""
            return text.upper()

        super().__init__(tools)

    def reset(self, **_):
        return Observation()

    def _step_impl(self, action, **_):
        return Observation()


app = FastAPI()
app.mount("/game", create_fastapi_app(Game, Guess, Hint, max_concurrent_envs=4))
app.mount("/tools", create_fastapi_app(Shouting, CallToolAction, CallToolObservation, max_concurrent_envs=4))
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="warning")
