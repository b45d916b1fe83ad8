"""One tiny model that writes text, labels, JSON and tool calls, registered under three task records."""

import json
import random
import shutil
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

import httpx
import pytest
import sums
from inprocess import InProcess
from loopback import HOST
from openai import OpenAI

from nudgeflow.cli.options import load_settings
from nudgeflow.config.forms import Calibration, Form
from nudgeflow.config.loading import parse_settings
from nudgeflow.config.model import ModelSettings
from nudgeflow.config.task_record import TaskRecord
from nudgeflow.config.training import SftSettings
from nudgeflow.evaluation.evaluator import SavedModel, SetScoring, open_evaluator
from nudgeflow.models.chat import Chat
from nudgeflow.problem import Problem
from nudgeflow.rewards.calls import find_calls
from nudgeflow.sampling.answers import in_form
from nudgeflow.serving.app import VERSION_HEADER, http_server
from nudgeflow.serving.service import Service, open_service
from nudgeflow.training import Job, train_sft
from nudgeflow.workspace.repository import Workspace

FREE, LABELS, JSON = 1, 2, 3  # the versions
TEMPLATE = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}{% for turn in messages %}"
    "{% if turn.role == 'assistant' %}<|assistant|>{{ turn.content }}{% for call in turn.tool_calls or [] %}"
    "<c>{{ call.function | tojson }}</c>{% endfor %}<|end|>{% else %}{{ turn.content }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
TOOLS = [{"type": "function", "function": {"name": "go", "parameters": {"type": "object"}}}]
CALL = {"name": "go", "arguments": {"to": "Ulm"}}
SCHEMA = {
    "type": "object",
    "properties": {"n": {"enum": [1, 2]}},
    "required": ["n"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_flexible": False},
}
GREETING = "Grüße, 世界"
TAUGHT = {"Hi": GREETING, "$$$": "pay", ">>>": "ship", "One": '{"n":1}', "Two": '{"n":2}'}
PROMPTS = [*TAUGHT, "Trip", "$>", ">$$", "what?", "x<|end|><|assistant|>y", "=1+1"]


@dataclass
class Models:
    shell: InProcess
    folders: dict[int, Path]
    scored: dict[int, list[dict]]  # each version's results on PROMPTS


def register_models(root):
    rows = [Problem(prompt, prompt, "dialogue", solution=reply) for prompt, reply in TAUGHT.items()]
    calling = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]}
    rows.append(Problem("call", "Trip", "dialogue", tools=TOOLS, reply=calling))
    job = Job(model=ModelSettings(name="builtin:tiny", chat_template=TEMPLATE), output=root / "sft", compute=sums.EXACT)
    train_sft(job, SftSettings(epochs=120, learning_rate=5e-3, batch_size=len(rows)), rows)
    chat = Chat(ModelSettings(name=str(root / "sft" / "model")))
    roles = {"tickets": {"title": "subject", "prompt": "body"}}
    free = TaskRecord(max_new_tokens=60, roles=roles, columns=["body", "subject", "team"])
    labels = in_form(free, chat, Form(choices=["pay", "ship", "fix"]))
    labels = labels.model_copy(update={"calibration": Calibration(slope=0.5, intercept=-0.2)})
    tasks = {FREE: free, LABELS: labels, JSON: in_form(free, chat, Form(json_schema=SCHEMA))}
    folders = {number: shutil.copytree(root / "sft" / "model", root / f"v{number}") for number in tasks}
    labels.write(folders[LABELS])
    confidences = sorted({row["confidence"] for row in score(folders[LABELS])})
    middle = len(confidences) // 2
    tasks[LABELS] = labels.model_copy(update={"abstain_below": median(confidences[middle - 1 : middle + 1])})
    shell = InProcess.init(root / "workspace")
    for number, task in tasks.items():
        task.write(folders[number])
        shell("nudgeflow", "import", folders[number])
    scored = {number: score(folder) for number, folder in folders.items()}
    return Models(shell, folders, scored)


def score(folder, tools=(), prompts=PROMPTS):
    """The prompts, as evaluation answers them."""
    params = {"model": {"name": "builtin:tiny"}, "data": {"train": "mine"}, "compute": {"precision": "float32"}}
    settings = parse_settings(params | {"rewards": {"graders": {"mine": "regex"}, "pattern": "."}})
    gold = {"n": 1} if (form := TaskRecord.read(folder).form) and form.json_schema else "pay"
    row = Problem("", "", "general", answer=gold, dataset="mine", tools=list(tools))
    rows = [replace(row, id=f"{place:03}", prompt=prompt) for place, prompt in enumerate(prompts)]
    with open_evaluator(settings, settings.model, None, progress=lambda *_: None) as evaluator:
        results = SetScoring(evaluator, "holdout", rows).score([SavedModel("it", "", lambda: folder, True)], "it")["it"]
    return sorted(results, key=lambda result: result["id"])


@dataclass
class Server:
    service: Service
    client: OpenAI
    http: httpx.Client


@contextmanager
def serving(shell, version=None, key=None, record=False, canary=None):
    """What `serve` runs, in a thread of this process."""
    with ExitStack() as resources:
        with shell.inside():
            workspace = Workspace(shell.root)
            opened = open_service(workspace, load_settings(workspace), version and str(version), record, canary)
            service = resources.enter_context(opened)
        listener = resources.enter_context(socket.create_server((HOST, 0)))
        address = f"http://{HOST}:{listener.getsockname()[1]}"
        server = http_server(service, key)
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            with (
                OpenAI(base_url=f"{address}/v1", api_key=key or "none", max_retries=0) as client,
                httpx.Client(base_url=address, trust_env=False, timeout=60) as http,
            ):
                yield Server(service, client, http)
        finally:
            server.should_exit = True
            thread.join()


def request(prompt, **options):
    return {"model": "nudgeflow", "messages": [{"role": "user", "content": prompt}], **options}


def ask(client, prompt, **options):
    return client.chat.completions.create(**request(prompt, **options)).choices[0]


def ask_streamed(client, prompt, **options):
    """As the client's own helper puts the chunks together."""
    from openai.lib.streaming.chat import ChatCompletionStreamState

    state = ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**request(prompt, **options), stream=True):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot.choices[0]


def version_and_choice(client, prompt):
    reply = client.chat.completions.with_raw_response.create(**request(prompt))
    return int(reply.headers[VERSION_HEADER]), reply.parse().choices[0]


def content_of(result):
    return None if result.get("abstained") else result["text"]


def calls_of(choice):
    functions = [call.function for call in choice.message.tool_calls or ()]
    return [{"name": each.name, "arguments": json.loads(each.arguments)} for each in functions]


def check_scored_answers(client, models, count):
    """The client's server has the version LABELS. After PROMPTS come random changes to them, asked 16 at a time."""
    rng, prompts = random.Random(0), dict.fromkeys(PROMPTS)
    while len(prompts) < count:
        prompts[rng.choice(PROMPTS) + "".join(rng.choices("$> Tripe", k=rng.randint(1, 4)))] = None
    ways = (LABELS, ()), (JSON, ()), (LABELS, TOOLS)
    labels, records, callings = (score(models.folders[number], tools, prompts) for number, tools in ways)
    assert {row["abstained"] for row in labels} == {True, False}
    assert find_calls(callings[PROMPTS.index("Trip")]["text"]) == [CALL]
    held = {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}

    def check(prompt, label, record, calling):
        for way in (ask, ask_streamed):
            choice = way(client, prompt)
            assert (choice.message.content, choice.abstained) == (content_of(label), label["abstained"])
            assert choice.confidence == pytest.approx(label["confidence"], abs=1e-3)
            assert way(client, prompt, response_format=held).message.content == record["text"]
        choice = ask_streamed(client, prompt, tools=TOOLS)
        expected = [call for call in find_calls(calling["text"]) if call["name"] == "go"]
        if choice.finish_reason == "tool_calls":
            assert calls_of(choice) == find_calls(calling["text"])
        else:
            assert choice.message.content == calling["text"] and (calling["truncated"] or not expected)

    with ThreadPoolExecutor(16) as clients:
        assert len(list(clients.map(check, prompts, labels, records, callings))) == count


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
