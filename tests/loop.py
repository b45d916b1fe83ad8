"""Users of a tiny router whose labelled rows leave it something to learn from their feedback."""

import json
import random

import weekly
from served import VERSION_HEADER, ask, request

UNTAUGHT = [("%%%", "&&&", "***"), ("+++", "~~~", "^^^")]  # marks that no labelled row has


def workspace(root):
    """Its holdout cannot tell later models apart, so only live ratings can promote one."""
    shell = weekly.workspace(root)
    settings = weekly.PARAMS | {"feedback": {"learning_rate": 3e-3, "epochs": 6, "old_rows": 1}}
    (root / "params.yaml").write_text(json.dumps(settings))
    weekly.add(shell, weekly.tickets(300))
    return shell


def missed_teams(client, marks):
    """For each mark, the team that the served model gives it least."""
    rng = random.Random(0)
    given = {mark: [ask(client, _ticket(mark, rng)).message.content for _ in range(8)] for mark in marks}
    return {mark: min(weekly.THREE, key=teams.count) for mark, teams in given.items()}


def _ticket(mark, rng):
    return "".join(rng.choices("abcdefghijklmnop", k=6)) + f"\n\n{mark}"


def use(client, marks, count, seed, correcting=False):
    """Asks, and says what it thinks of each answer. Returns, by version, whether each of its answers was right."""
    rng, found = random.Random(seed), {}
    for mark in rng.choices(list(marks), k=count):
        raw = client.chat.completions.with_raw_response.create(**request(_ticket(mark, rng)))
        is_right = (reply := raw.parse()).choices[0].message.content == marks[mark]
        said = {"correction": marks[mark]} if correcting and not is_right else {"score": float(is_right)}
        client.post("/feedback", body={"id": reply.id, **said}, cast_to=object)
        found.setdefault(int(raw.headers[VERSION_HEADER]), []).append(is_right)
    return found
