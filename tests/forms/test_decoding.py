"""The built-in engine under a grammar."""

import json
import math
from collections import Counter
from contextlib import closing
from dataclasses import replace

import pytest
import sums
import torch
from seeds import seed

from nudgeflow.config.forms import Form
from nudgeflow.config.model import ModelSettings
from nudgeflow.config.task_record import TaskRecord
from nudgeflow.errors import InputError
from nudgeflow.models.chat import Chat
from nudgeflow.models.tiny import tiny_model
from nudgeflow.sampling import Request, open_engine
from nudgeflow.sampling.answers import answer_of, in_form, request_for
from nudgeflow.sampling.builtin.batch import RunningBatch
from nudgeflow.sampling.builtin.rows import Row
from nudgeflow.sampling.grammars import Matchers, allowed_tokens
from nudgeflow.sampling.offline import OfflineEngine

SMALL = ModelSettings(name="builtin:small")  # it has a token for `12`, and for `1` and `2`
LABELS = ["1", "12", "12+7", "card", "card_arrival", 'é "x" | <[3]>', "<|end|>"]
THINKING = (
    "{% for m in messages %}{% if m.role == 'assistant' %}<|assistant|><think></think>{{ m.content }}<|end|>"
    "{% else %}{{ m.content }}{% endif %}{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


@pytest.fixture(scope="module")
def chat():
    return Chat(SMALL)


@pytest.fixture(scope="module")
def engine(chat):
    with closing(open_engine(SMALL, sums.EXACT, chat.stop_ids)) as opened:
        yield opened


def task_of(chat, **form):
    return in_form(TaskRecord(max_new_tokens=40), chat, Form(**form))


def requests_of(task, chat, count, text="{}"):
    return [request_for(task, chat, [{"role": "user", "content": text.format(n)}], seed=seed(n)) for n in range(count)]


def answers(task, chat, engine, requests, temperature):
    return [answer_of(task, chat, each, True, temperature) for each in engine.generate(requests, temperature)]


def test_a_label_is_written_in_the_tokens_that_sft_teaches_with_its_probability_among_labels(chat, engine):
    task, model, taught = task_of(chat, choices=LABELS), tiny_model(SMALL.name), list(map(chat.response, LABELS))
    requests = requests_of(task, chat, 40)
    for request, completion in zip(requests, engine.generate(requests, 1.0), strict=True):
        tokens, expected = tuple(completion.tokens), 0.0
        logits = model(torch.tensor([request.prompt + tokens])).logits[0, len(request.prompt) - 1 :]
        for at, token in enumerate(tokens):
            options = list({each[at] for each in taught if each[:at] == tokens[:at]})
            expected += (logits[at, token] - logits[at, options].logsumexp(0)).item()
        answer = answer_of(task, chat, completion, True, 1.0)
        assert tokens == chat.response(answer.text)
        assert answer.text in LABELS
        assert answer.confidence == pytest.approx(math.exp(expected), abs=1e-4)


def test_a_label_needs_no_more_passes_than_it_has_choices(chat, engine, monkeypatch):
    task = task_of(chat, choices=["a long label", "the other label"])
    monkeypatch.setattr(engine, "_advance", None)
    assert {each.text for each in answers(task, chat, engine, requests_of(task, chat, 4), 0)} <= {*task.form.choices}


def test_free_and_held_requests_share_a_batch_and_either_path_gives_the_same(chat, engine, monkeypatch):
    held = requests_of(task_of(chat, choices=LABELS), chat, 6)
    free = [replace(each, grammar=None, max_tokens=6) for each in held]
    apart = [each.tokens for batch in (held, free) for each in engine.generate(batch, 1.0)]
    assert [each.tokens for each in engine.generate(held + free, 1.0)] == apart
    monkeypatch.setattr(engine.network, "takes_trees", False)
    assert [each.tokens for each in engine.generate(held + free, 1.0)] == apart


def test_only_the_letters_of_the_prompts_options_are_allowed(chat, engine):
    task = task_of(chat, lettered=True)
    requests = requests_of(task, chat, 60, "Is {} vitamin E.?\n\nA. yes\nB. no\nC. perhaps")
    assert {each.text for each in answers(task, chat, engine, requests, 2.0)} == set("ABC")
    assert requests_of(task, chat, 1, "No options")[0].grammar is None


def test_json_keeps_to_its_schema_in_any_tokens_that_spell_it(chat, engine):
    fields = {"n": {"enum": [12, 7]}, "ok": {"type": "boolean"}}
    schema = {"type": "object", "properties": fields, "required": ["n", "ok"], "additionalProperties": False}
    task = task_of(chat, json_schema=schema | {"x-guidance": {"whitespace_flexible": False}})
    for answer in answers(task, chat, engine, requests_of(task, chat, 8), 1.0):
        assert json.loads(answer.text) in [{"n": n, "ok": ok} for n in (12, 7) for ok in (True, False)]
        assert answer.confidence is None
    grammar = task_of(chat, json_schema=schema).form.grammars[0]
    matcher = Matchers(chat.tokenizer, len(chat.tokenizer), chat.stop_ids).start(grammar)
    for token in chat.response('{\n  "n": 12,\n  "ok": true\n}'):
        assert allowed_tokens(matcher)[token]
        matcher.consume_token(token)


def test_a_schema_that_cannot_be_enforced_is_refused(chat):
    with pytest.raises(InputError, match="cannot be enforced"):
        task_of(chat, json_schema={"type": "array", "uniqueItems": True})


@pytest.mark.parametrize("form", [{"choices": ["yes", "no"]}, {"json_schema": {"enum": ["yes", "no"]}}])
def test_what_the_template_puts_before_an_answer_is_written_and_not_shown(engine, form):
    chat = Chat(SMALL.model_copy(update={"chat_template": THINKING}))
    task = task_of(chat, **form)
    [request] = requests_of(task, chat, 1)
    [completion] = engine.generate([request], 0)
    assert chat.text(completion.tokens).startswith("<think></think>")
    assert answer_of(task, chat, completion, True).text.strip('"') in ("yes", "no")


def test_thousands_of_labels(chat, engine):
    task = task_of(chat, choices=[f"{n} x{n * 7}" for n in range(3000)])
    assert {each.text for each in answers(task, chat, engine, requests_of(task, chat, 8), 0)} <= {*task.form.choices}


def test_stored_answers_are_kept_apart_by_their_grammar(chat, tmp_path):
    engine = OfflineEngine(SMALL, sums.EXACT, chat.stop_ids, store=tmp_path)
    for label in ("yes", "no"):
        [completion] = engine.generate([Request((5, 1), 8, 0, grammar=task_of(chat, choices=[label]).grammar([]))], 0)
        assert chat.text(completion.tokens) == label


@pytest.mark.parametrize("limit", ["rows", "memory", "no trees"])
def test_requests_that_join_a_running_batch_get_what_they_would_alone(chat, engine, monkeypatch, limit):
    held = requests_of(task_of(chat, choices=LABELS), chat, 6, "Route this: {}")
    free = [
        replace(each, prompt=each.prompt * (1 + n % 3 * 4), grammar=None, max_tokens=9) for n, each in enumerate(held)
    ]
    asked = [(each, (0, 1, 0.7)[n % 3]) for n, each in enumerate([*free, *held, held[0], held[0], *free[::-1]])]
    alone = [engine.generate([request], temperature)[0] for request, temperature in asked]
    monkeypatch.setattr(engine, "slot_budget", 256 if limit == "memory" else engine.slot_budget)
    monkeypatch.setattr(engine.network, "takes_trees", limit != "no trees")
    batch, streamed = RunningBatch(engine, max_rows=4), {}
    while asked or batch:
        if asked:
            streamed[batch.add(*asked.pop(0))] = []
        for job, tokens in batch.step().items():
            streamed[job] += tokens
        assert batch._decoder.cache.lanes * batch._decoder.cache.capacity <= engine.slot_budget
    for (job, tokens), expected in zip(streamed.items(), alone, strict=True):
        assert tokens == job.completion.tokens == expected.tokens
        assert job.completion.logprobs == pytest.approx(expected.logprobs, abs=1e-4)


def test_a_running_batch_reads_a_shared_opening_once(chat, engine, monkeypatch):
    opening = "Answer in one word. " * 5
    first, *later = requests_of(TaskRecord(max_new_tokens=6), chat, 5, opening + "{}")
    alone = engine.generate(later, 0)
    batch = RunningBatch(engine)
    batch.add(first)
    batch.step()
    read, run_nodes = [], engine.network.run_nodes
    monkeypatch.setattr(engine.network, "run_nodes", lambda *given: read.append(len(given[0])) or run_nodes(*given))
    jobs = [batch.add(request) for request in later]
    while batch:
        batch.step()
    assert read[0] < len(first.prompt)
    for job, expected in zip(jobs, alone, strict=True):
        assert job.completion.tokens == expected.tokens
        assert job.completion.logprobs == pytest.approx(expected.logprobs, abs=1e-4)


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("right", [0, 1, 2])
def test_a_draft_saves_passes_where_it_is_right_and_changes_no_answer(chat, engine, monkeypatch, temperature, right):
    held = requests_of(task_of(chat, json_schema={"type": "array", "minItems": 4}), chat, 2)
    asked = [*requests_of(TaskRecord(max_new_tokens=20), chat, 3, "Say {}."), *held]
    alone = dict(zip(asked, engine.generate(asked, temperature), strict=True))

    def draft(row, most):
        coming = alone[row.request].tokens[len(row.completion.tokens) : -1][:most]
        return [token if at < right else token ^ 1 for at, token in enumerate(coming)]

    monkeypatch.setattr(Row, "draft", draft)
    batch, passes = RunningBatch(engine, max_rows=2), Counter()
    jobs = [batch.add(request, temperature) for request in asked]
    while batch:
        passes.update(list(batch.step()))
    for job, expected in zip(jobs, alone.values(), strict=True):
        assert job.completion.tokens == expected.tokens
        assert job.completion.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
        assert job.row.request.grammar or passes[job] == math.ceil(len(expected.tokens) / (1 + right))


@pytest.mark.parametrize(
    ("prompt", "written", "expected"),
    [
        ((1, 2, 3, 4, 9, 2, 5), [1, 2], [3, 4]),  # the longer match
        ((2, 3, 4, 2, 5, 6), [2], [5, 6]),  # the later one
        ((1, 2, 3), [7], []),
        ((1, 2, 1), [], []),
        ((1, 2, 3), [7, 7, 1], [2]),  # the last token needs no pass after it
    ],
)
def test_a_draft_is_what_followed_the_same_tokens_before(prompt, written, expected):
    row = Row(Request(prompt, max_tokens=5, seed=0), frozenset())
    for token in written:
        row.add(token, 0.0)
    assert row.draft(2) == expected


def test_a_cancelled_request_frees_its_place(chat, engine):
    [request] = requests_of(task_of(chat, json_schema={"type": "string", "minLength": 200}), chat, 1)
    batch = RunningBatch(engine, max_rows=1)
    running, waiting, last = (batch.add(request) for _ in range(3))
    assert list(batch.step()) == [running]
    batch.cancel(running)
    batch.cancel(waiting)
    assert (list(batch.step()), len(batch)) == ([last], 1)
