"""Tools as a user would write them."""

import json
import os
import subprocess
import time
from pathlib import Path


class Counter:
    def reset(self, start=0):
        self.count = start
        return f"The count is {start}."

    def add(self, amount: int) -> int:
        """Adds to the count.

        Args:
            amount: How much.
        """
        if amount < 0:
            raise ValueError("it only goes up")
        self.count += amount
        return self.count

    def get_reward(self):
        return float(self.count == 5)


class Unruly:
    def __init__(self, pids):
        self._pids = Path(pids)

    def act(self, how: str) -> str:
        """Misbehaves.

        Args:
            how: In which way.
        """
        with self._pids.open("a") as file:
            print(os.getpid(), subprocess.Popen(["sleep", "600"]).pid, file=file)
        if how == "hang":
            time.sleep(600)
        if how == "crash":
            os._exit(1)
        if how == "outage":
            raise ConnectionError("the service is away")
        return how


class Undocumented:
    def tool(self, what):
        return what


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


class Overruling:
    """A judge that has the first turn call the calculator."""

    def review(self, cases):
        from nudgeflow.explore.judges import Verdict

        return [Verdict() if case.first_new else Verdict(0, call("calculator", expression="12*3")) for case in cases]
