"""What SFT adds to a few labelled rows."""

import sums

from nudgeflow.config.model import ModelSettings
from nudgeflow.config.training import SftSettings
from nudgeflow.explore.stream import Stream
from nudgeflow.problem import Problem
from nudgeflow.training import Job
from nudgeflow.training.sft import SftTrainer, label_names


def test_labels_that_are_words_become_prompts():
    labels = ["card_arrival", "17", "B"]
    rows = [
        Problem(str(n), "?", "general", label, solution=label, choices=labels) for n, label in enumerate(2 * labels)
    ]
    assert [(row.prompt, row.solution) for row in label_names(rows)] == [("card arrival", "card_arrival")]


def test_words_are_dropped_from_prompts_alike_after_a_resume(tmp_path):
    job = Job(model=ModelSettings(name="builtin:tiny"), output=tmp_path, compute=sums.EXACT)

    def tokens(chance, steps):
        rows = Stream([Problem("1", "abc " * 100 + "end", solution="one two")], seed=0)
        trainer = SftTrainer(job, SftSettings(word_dropout=chance, batch_size=4), rows, steps=9)
        return [trainer.step(step)["tokens"] for step in steps]

    [whole], dropped = tokens(0, [0]), tokens(0.5, [0, 1, 2])
    assert all(0.35 * whole < each < 0.65 * whole for each in dropped) and tokens(0.5, [2]) == dropped[2:]
