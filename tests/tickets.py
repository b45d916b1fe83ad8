"""A workspace in which `builtin:tiny` learns to route tickets in seconds, and what the tests of serving share."""

import csv
import json
import random
import re
from contextlib import contextmanager
from pathlib import Path

from inprocess import InProcess
from openai import OpenAI

TEAMS = {"pay": "$$$", "ship": ">>>", "fix": "###"}
PARAMS = """
model:
  name: builtin:tiny
  system_prompt: Route.
  prompt_template: "T: {subject}/{body} ="
compute: {threads: 1}
data: {train: tickets, holdout_share: 0.2, validation_share: 0.1}
sft: {learning_rate: 5.0e-3, warmup_steps: 5, batch_size: 16, epochs: 6}
rl: off
evaluation: {max_new_tokens: 8}
"""


def add_tickets(shell, weights=(1, 1, 1), seed=0):
    rng, path = random.Random(seed), shell.root.parent / "tickets.csv"
    with path.open("w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["subject", "body", "team"])
        for team in rng.choices(list(TEAMS), weights, k=300):
            rows.writerow(["".join(rng.choices("abcdefghijklmnop", k=6)), TEAMS[team], team])
    shell("nudgeflow", "data", "add", "tickets", path)


def workspace(root):
    shell = InProcess.init(root, "classify")
    (root / "params.yaml").write_text(PARAMS)
    add_tickets(shell)
    return shell


def scored_answers(shell, model="champion"):
    result = shell.json("evaluate", model, "--on", "validation")
    return [json.loads(line) for line in Path(result["answers"], "validation.jsonl").read_text().splitlines()]


@contextmanager
def served(shell, *options):
    server = shell.start("nudgeflow", "serve", *options)
    try:
        address = re.search(r"http://127\.0\.0\.1:\d+/v1", server.stdout.readline())
        assert address, server.communicate()
        with OpenAI(base_url=address[0], api_key="none") as client:
            yield client
    finally:
        server.terminate()
        server.communicate(timeout=120)


def check_served_answers(client, rows):
    assert [model.id for model in client.models.list()] == ["nudgeflow"]
    assert len({row["text"] for row in rows}) > 1
    for row in rows:
        request = {"model": "nudgeflow", "messages": [{"role": "user", "content": row["prompt"]}], "max_tokens": 8}
        assert client.chat.completions.create(**request).choices[0].message.content == row["text"]
    chunks = client.chat.completions.create(**request, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == row["text"]
