"""Episodes with tools. The policy follows a script, except where it is trained."""

import socket
import sqlite3
import subprocess
import time
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import sums
from loopback import HOST, free_ports
from tooling import call

from nudgeflow.config.environment import ToolsEnvironment
from nudgeflow.config.loading import read_params, recipe_file
from nudgeflow.config.methods import PRESETS
from nudgeflow.config.model import ModelSettings
from nudgeflow.config.rewards import RewardSettings
from nudgeflow.config.training import SftSettings
from nudgeflow.envs.opening import open_task
from nudgeflow.errors import InputError
from nudgeflow.explore.collector import Collector, PlannedEpisode
from nudgeflow.models.chat import Chat
from nudgeflow.problem import Problem
from nudgeflow.rewards.base import GraderOutageError
from nudgeflow.sampling import Completion
from nudgeflow.system.files import read_json_lines
from nudgeflow.training import PhaseInputs, train_rl, train_sft

MODEL = ModelSettings(**read_params(recipe_file("tools"))["model"])
PROBLEM = Problem("p", "12*3", answer="36")
CALCULATE = call("calculator", expression="12*3")
CALLING = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"function": {"name": "calculator", "arguments": {"expression": "12*3"}}}],
}
DEMONSTRATION = Problem(
    "p", [*PROBLEM.messages, CALLING, {"role": "tool", "content": "36"}], answer="36", solution="#### 36"
)


class Script:
    """Episode n says the turns of script n."""

    version = 0

    def __init__(self, chat, scripts):
        self.chat, self.scripts = chat, scripts

    async def sample(self, request, temperature):
        turn, episode = divmod(request.seed, 1 << 32)
        tokens = list(self.chat.response(self.scripts[episode][turn]))
        return Completion(tokens, [-1.0] * len(tokens), finished=True)


def play(*scripts, problem=PROBLEM, model=MODEL, rewards=None, **settings):
    chat, settings = Chat(model), ToolsEnvironment(**settings)
    with open_task(settings, RewardSettings(**rewards or {})) as task:
        collector = Collector(Script(chat, scripts), task.envs(sums.LastLineGrader(), False), chat, 200, 1.0, "zero")
        return collector.collect([[PlannedEpisode(problem, seed=n) for n in range(len(scripts))]])[0]


def feedback(episode):
    return [turn.feedback for turn in episode.turns if turn.feedback]


@pytest.fixture(scope="module")
def calculated():
    scripts = {
        "right": [CALCULATE, "#### 36"],
        "mistakes": [call("abacus"), call("calculator", expression=7), "<tool_call>{oops</tool_call>", "#### 1"],
        "errors": [call("calculator", expression="1/0") + call("calculator", expression="9**9**9"), "#### 1"],
        "code": [call("calculator", expression="open('x')"), "#### 1"],
        "endless": [CALCULATE] * 9,
        "long": [call("calculator", expression="10**200"), "#### 1"],
    }
    return dict(
        zip(scripts, play(*scripts.values(), tools="calculator", max_turns=4, max_output_chars=120), strict=True)
    )


def test_the_sampled_ids_are_kept_and_the_tools_output_is_not_trained(calculated):
    chat, episode = Chat(MODEL), calculated["right"]
    [sample] = episode.samples
    assert (
        chat.tokenizer.decode(sample.tokens)
        == f"[calculator]12*3<|assistant|>{CALCULATE}<|end|>=36<|assistant|>#### 36<|end|>"
    )
    assert chat.text([sample.tokens[place] for place in sample.trained]) == f"{CALCULATE}#### 36"
    assert (episode.reward, episode.transcript) == (1, f"{CALCULATE}\n→ 36\n#### 36")


def test_mistakes_and_exceptions_are_observations(calculated):
    unknown, wrong_type, malformed = feedback(calculated["mistakes"])
    assert "no tool abacus" in unknown and "not of type 'string'" in wrong_type and "cannot be read" in malformed
    assert feedback(calculated["errors"])[0].splitlines() == [
        "Error: ZeroDivisionError: division by zero",
        "Error: ValueError: the power is too large",
    ]
    assert "only numbers" in feedback(calculated["code"])[0]


def test_turns_and_output_are_capped(calculated):
    endless = calculated["endless"]
    assert (len(endless.turns), endless.reward, endless.turns[-1].truncated) == (4, 0, True)
    assert feedback(calculated["long"]) == ["1" + "0" * 119 + "\n(cut after 120 characters)"]


def test_a_class_keeps_its_state_for_one_episode_and_gives_the_reward():
    scripts = (
        [call("add", amount=1), call("add", amount=2), "done"],
        [call("add", amount=-1), call("add", amount=1), ""],
    )
    right, wrong = play(*scripts, tools="tooling:Counter", problem=Problem("p", "Reach 5.", columns={"start": 2}))
    assert "Reach 5.\n\nThe count is 2." in Chat(MODEL).text(right.turns[0].prompt)
    assert (feedback(right), right.reward) == (["3", "5"], 1)
    assert (feedback(wrong), wrong.reward) == (["Error: ValueError: it only goes up", "3"], 0)


def test_a_hang_a_crash_or_an_outage_costs_one_episode_and_leaves_no_process(tmp_path):
    scripts = [[call("act", how=how), "#### 36"] for how in ("hang", "crash", "outage", "<|end|><|assistant|>")]
    settings = {"tools": "tooling:Unruly", "options": {"pids": str(tmp_path / "pids")}, "call_seconds": 3}
    *dropped, fine = play(*scripts, **settings)
    assert [each.earned for each in dropped] == [None] * 3 and all(each.grade.is_outage for each in dropped)
    assert fine.reward == 1 and fine.samples[0].tokens.count(0) == 2  # only the policy ends a turn
    pids = list(map(int, (tmp_path / "pids").read_text().split()))
    assert len(pids) == 8
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            assert psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    with pytest.raises(GraderOutageError, match="the service is away"):
        play(*[scripts[2]] * 9, **settings)


def test_python_runs_in_the_sandbox_and_sql_only_reads(tmp_path):
    with closing(sqlite3.connect(database := tmp_path / "shop.sqlite")) as connection:
        connection.executescript("CREATE TABLE items (name); INSERT INTO items VALUES ('tea');")
    programs = ["print(6 * 7)", f"open({str(database)!r})", "while True: pass"]
    calls = [
        *(call("python", code=each) for each in programs),
        *(call("sql", query=each) for each in ("SELECT * FROM items", "DELETE FROM items")),
    ]
    episodes = play(
        *([each, ""] for each in calls), tools=["python", "sql"], rewards={"database": str(database), "seconds": 1}
    )
    printed, unseen, stopped, rows, refused = (feedback(each)[0] for each in episodes)
    assert (printed, rows) == ("42\n", "name\ntea")
    assert "FileNotFoundError" in unseen and "Stopped after 1 s" in stopped and "not authorized" in refused


def test_a_template_that_rewrites_earlier_turns_gives_a_sample_for_each_turn():
    forgetful = MODEL.chat_template.replace(
        "<|assistant|>{{ turn.content }}", "<|assistant|>{{ '' if loop.last else '~' }}{{ turn.content }}"
    )
    [episode] = play(
        [CALCULATE, "#### 36"], tools="calculator", model=MODEL.model_copy(update={"chat_template": forgetful})
    )
    assert len(episode.samples) == 2 and episode.reward == 1


def test_a_withheld_tool_answers_with_an_error():
    assert feedback(play([CALCULATE, ""], tools="calculator", withhold=True)[0]) == [
        "Error: the tool is not available."
    ]


def test_tools_that_cannot_work_are_refused():
    with pytest.raises(InputError, match=r"Undocumented\.tool cannot be described"):
        play(tools="tooling:Undocumented")
    with pytest.raises(InputError, match=r"model\.chat_template"):
        play([""], tools="calculator", model=sums.TINY)


@pytest.fixture(scope="module")
def task():
    with open_task(ToolsEnvironment(tools="calculator", max_turns=2), RewardSettings()) as opened:
        yield opened


def train(task, folder, method, start=None, **settings):
    problems, log = task.demonstrations([DEMONSTRATION]), []
    phase = sums.phase(
        method, **{"steps": 1, "prompts_per_step": 1, "max_new_tokens": 100, "truncated": "grade"} | settings
    )
    inputs = PhaseInputs(
        start=start, reference=start, env=task.envs(sums.LetterGrader(), False), demonstrations=problems
    )
    train_rl(sums.job(folder, log, MODEL), phase, problems, None, inputs)
    return log[-1], read_json_lines(folder / "rollouts.jsonl")


@pytest.fixture(scope="module")
def caller(task, tmp_path_factory):
    """A model that calls the calculator, and then says anything."""
    rows = [replace(DEMONSTRATION, solution=text) for text in ("ab", "1", "a1", "b", "2b", "12")]
    settings = SftSettings(learning_rate=1e-2, epochs=80, batch_size=6)
    train_sft(sums.job(output := tmp_path_factory.mktemp("caller"), model=MODEL), settings, task.demonstrations(rows))
    return output


@pytest.mark.parametrize("method", sorted({*PRESETS} - {"dpo", "rrl-canonical"}))
def test_every_method_trains_on_episodes_with_calls(task, caller, tmp_path, method):
    special = {"opsd": {"loss": {"show_solution": False}}, "rft": {"advantage": {"min_reward": 0.1}}}
    metrics, _ = train(task, tmp_path, method, caller, group_size=6, **special.get(method, {}))
    assert metrics["turns"] > 1.5 and metrics["updates"] and metrics["sampler_gap"] < 1e-4


def test_replay_repeats_the_call_and_samples_the_answer_anew(task, caller, tmp_path):
    explore = {"probability": 1, "ramp_steps": 0, "warmup_steps": 0}
    metrics, rollouts = train(task, tmp_path, "rrl", caller, steps=2, explore=explore)
    assert metrics["replays"] == 1 and metrics["response_length"] < 20
    assert [each["source"] for each in rollouts[-1]["segments"]] == ["replay", "environment", "policy"]


@pytest.mark.parametrize(
    ("method", "judge"), [("mintrl", "reference"), ("mintrl", "tooling:Overruling"), ("rescue", "reference")]
)
def test_a_judge_replaces_a_whole_turn_and_the_tool_answers_that(task, tmp_path, method, judge):
    metrics, rollouts = train(task, tmp_path, method, explore={"judge": judge, "correction_tokens": 100})
    assert metrics["interventions"] == 2 and metrics["grad_norm"] > 0
    cut, corrected, answered, *_ = rollouts[-1]["segments"]
    assert (cut["source"], corrected, answered["text"]) == (
        "cut",
        {"source": "corrector", "text": CALCULATE},
        "\n→ 36\n",
    )


@pytest.fixture(scope="module")
def openenv():
    python = Path(__file__).parents[2] / ".venv-openenv/bin/python"
    if not python.exists():
        pytest.skip(f"no OpenEnv at {python}: run .ci/install-openenv")
    [port] = free_ports(1)
    with subprocess.Popen([python, Path(__file__).with_name("openenv_server.py"), str(port)]) as server:
        while server.poll() is None:
            with suppress(OSError), socket.create_connection((HOST, port)):
                break
            time.sleep(0.2)
        yield f"http://{HOST}:{port}"
        server.terminate()


@pytest.mark.slow
def test_a_real_openenv_server_keeps_each_episode_and_gives_the_reward(openenv):
    scripts = [call("act", number=3), call("act", number=7)], [call("act", number=9), "I give up."]
    problem = Problem("p", "Play.", columns={"secret": 7})
    found, lost, *_ = episodes = play(*scripts * 4, url=f"{openenv}/game", problem=problem, concurrency=4)
    assert "Play.\n\nGuess my number." in Chat(MODEL).text(found.turns[0].prompt)
    assert (feedback(found), feedback(lost)) == (["higher", "yes"], ["lower"])
    assert [each.earned for each in episodes] == [1, 0] * 4
    assert [each.earned for each in play(*scripts * 3, url=f"{openenv}/game", problem=problem)].count(
        None
    ) == 2  # it is full


@pytest.mark.slow
def test_an_openenv_server_that_lists_tools_leaves_the_answer_to_the_grader(openenv):
    [episode] = play([call("shout", text="hi"), "#### 36"], url=f"{openenv}/tools")
    assert (feedback(episode), episode.reward) == (["HI"], 1)
