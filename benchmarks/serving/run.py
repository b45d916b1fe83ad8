"""`nudgeflow serve` under load, on loopback: what survives promotions, kills and many requests.

python -m benchmarks.serving [--only PART …] [--json]
"""

import argparse
import asyncio
import csv
import itertools
import json
import random
import re
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import aiohttp
import psutil

from benchmarks.commands import OURS, nudgeflow
from nudgeflow.feedback.log import TrafficLog
from nudgeflow.serving.app import VERSION_HEADER
from nudgeflow.workspace.repository import Workspace

CLIENTS, MOVES, KILLS, REQUESTS = 64, 20, 20, 100_000
TINY = """
model: {name: "builtin:tiny"}
compute: {threads: 1}
data: {train: tickets, holdout_share: 0.2}
sft: {learning_rate: 5.0e-3, warmup_steps: 5, batch_size: 16, epochs: 4}
rl: off
evaluation: {max_new_tokens: 8}
"""
Work = Callable[[aiohttp.ClientSession], Awaitable[None]]


def tiny_workspace(root: Path) -> Path:
    """With two versions of a router, of which the first is the champion."""
    nudgeflow(root, "init", workspace := root / "tiny", "--recipe", "classify")
    (workspace / "params.yaml").write_text(TINY)
    with (root / "tickets.csv").open("w", newline="") as file:
        rows = [
            (f"{'$>'[n % 2] * 3} {random.Random(n).randbytes(4).hex()}", ("pay", "ship")[n % 2]) for n in range(300)
        ]
        csv.writer(file).writerows([("text", "label"), *rows])
    nudgeflow(workspace, "data", "add", "tickets", root / "tickets.csv")
    for seed in (0, 1):
        nudgeflow(workspace, "run", "--set", f"seed={seed}")
    nudgeflow(workspace, "promote", 1, "--reason", "the benchmark")
    return workspace


@contextmanager
def serving(workspace: Path, *options: str) -> Iterator[tuple[psutil.Popen, str]]:
    with psutil.Popen([*OURS, "serve", *options], cwd=workspace, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server, next(found[0] for line in server.stdout if (found := re.search(r"http://\S+/v1", line))) + "/"
        finally:
            with suppress(psutil.NoSuchProcess):
                server.terminate()


async def ask(session: aiohttp.ClientSession, prompt: str = "$$$") -> tuple[dict[str, Any], str]:
    body = {"model": "nudgeflow", "messages": [{"role": "user", "content": prompt}]}
    async with session.post("chat/completions", json=body) as reply:
        return await reply.json(), reply.headers.get(VERSION_HEADER, "")


async def rate(session: aiohttp.ClientSession, answer_id: str) -> None:
    async with session.post("feedback", json={"id": answer_id, "score": 1}) as reply:
        await reply.read()


def together(address: str, *work: Work) -> None:
    async def run() -> None:
        options = {"raise_for_status": True, "timeout": aiohttp.ClientTimeout(total=None)}
        async with aiohttp.ClientSession(address, **options) as session:
            await asyncio.gather(*(each(session) for each in work))

    asyncio.run(run())


def promotions(workspace: Path) -> dict[str, Any]:
    counts, delays, answering = Counter[str](), list[float](), ["1"]

    async def client(session: aiohttp.ClientSession) -> None:
        while len(delays) < MOVES:
            counts["requests"] += 1
            try:
                answering[0] = (await ask(session))[1]
            except aiohttp.ClientError:
                counts["failed"] += 1

    async def operator(_: aiohttp.ClientSession) -> None:
        moves = itertools.cycle([("2", ["promote", 2, "--reason", "the benchmark"]), ("1", ["rollback"])])
        for wanted, command in itertools.islice(moves, MOVES):
            await asyncio.to_thread(nudgeflow, workspace, *command)
            moved = time.monotonic()
            while answering[0] != wanted:
                await asyncio.sleep(0.01)
            delays.append(time.monotonic() - moved)

    with serving(workspace, "--record") as (_, address):
        together(address, operator, *[client] * CLIENTS)
    return {"requests": counts["requests"], "failed": counts["failed"], "longest_switch_seconds": max(delays)}


def kills(workspace: Path) -> dict[str, Any]:
    acknowledged, rng = list[str](), random.Random(0)

    async def client(session: aiohttp.ClientSession) -> None:
        with suppress(aiohttp.ClientError):
            while True:
                await rate(session, answer_id := (await ask(session))[0]["id"])
                acknowledged.append(answer_id)

    async def killer(_: aiohttp.ClientSession) -> None:
        await asyncio.sleep(rng.uniform(1, 2))
        server.kill()

    for _ in range(KILLS):
        with serving(workspace, "--record") as (server, address):
            together(address, killer, *[client] * CLIENTS)
    with closing(TrafficLog(Workspace(workspace), "nudgeflow")) as log:
        kept = {each.id for day in log.days() for each in log.answers_on(day) if each.score}
    return {"acknowledged": len(acknowledged), "lost": len(set(acknowledged) - kept)}


def memory(workspace: Path) -> dict[str, Any]:
    numbers, megabytes = iter(range(1, REQUESTS + 1)), {}

    async def client(session: aiohttp.ClientSession) -> None:
        for number in numbers:
            reply, _ = await ask(session, f"$$$ {number}")
            if number % 10 == 0:
                await rate(session, reply["id"])
            if number % (REQUESTS // 10) == 0:
                megabytes[number] = round(server.memory_info().rss / 1e6)

    with serving(workspace, "--record") as (server, address):
        started = time.monotonic()
        together(address, *[client] * CLIENTS)
    return {"megabytes": megabytes, "requests_per_second": REQUESTS / (time.monotonic() - started)}


def main() -> None:
    parts = {"promotions": promotions, "kills": kills, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        workspace = tiny_workspace(Path(scratch))
        results = {name: part(workspace) for name, part in parts.items() if name in arguments.only}
    print(json.dumps(results, indent=None if arguments.json else 2))
