"""`init --data`, and what is written down in params.yaml."""

import json
import shutil
from pathlib import Path

import pytest
from inprocess import InProcess

from nudgeflow.config.loading import parse_settings, read_params
from nudgeflow.pipeline import tuning
from nudgeflow.system.files import write_json, write_json_lines
from nudgeflow.training.footprint import GB, Machine

TEAMS = ("billing", "shipping", "repairs", "accounts")
TICKETS = [
    {"ticket": f"T-{n}", "details": f"my {'b' * (n % 9)} {TEAMS[n % 4]} is {n}", "team": TEAMS[n % 4]}
    for n in range(200)
]
SUMS = [{"question": f"What is {n} + 1?", "answer": str(n + 1)} for n in range(200)]


@pytest.fixture
def init(tmp_path):
    def run(rows, *options, status=0):
        write_json_lines(tmp_path / "rows.jsonl", rows)
        command = ("nudgeflow", "init", "made", "--data", "rows.jsonl", "--model", "builtin:tiny", *options)
        done = InProcess(tmp_path)(*command, status=status)
        return InProcess(tmp_path / "made"), done.stdout + done.stderr

    return run


def settings_of(shell):
    return parse_settings(read_params(shell.root / "params.yaml"))


def test_a_file_goes_in_and_a_model_is_judged(init):
    shell, said = init(TICKETS)
    assert "Message: my  billing is 0" in said and "to learn:  billing" in said
    assert shell("git", "status", "--porcelain").stdout == ""
    settings, lines = settings_of(shell), (shell.root / "params.yaml").read_text().splitlines()
    assert settings.data.source("examples").columns == {"prompt": "details", "answer": "team", "unused": ["ticket"]}
    assert not settings.rl.phases
    chosen = ("learning_rate", "epochs", "holdout_share", "max_new_tokens", "max_prompt_tokens", "lora", "rl")
    assert all(any(line.strip().startswith(f"{key}:") and "  # " in line for line in lines) for key in chosen)
    summary = shell.run()
    prepared = next(stage["result"] for stage in summary["stages"] if stage["name"] == "prepare")
    assert not prepared["dropped"]["examples"]
    assert summary["gate"]["decision"] == "promoted"


@pytest.mark.parametrize(
    ("rows", "has_sft", "methods"),
    [
        (SUMS, False, ["nfpo"]),
        ([row | {"answer": f"Add.\n#### {row['answer']}"} for row in SUMS], True, []),
        ([{"prompt": f"Hi {n}", "chosen": f"Hello to you, {n}", "rejected": "No"} for n in range(200)], True, ["dpo"]),
    ],
)
def test_rl_is_added_only_for_what_sft_cannot_use(init, rows, has_sft, methods):
    settings = settings_of(init(rows)[0])
    assert (bool(settings.sft), [phase.method for phase in settings.rl.phases]) == (has_sft, methods)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([row | {"level": ("low", "high", "high")[n % 3]} for n, row in enumerate(TICKETS)], "--column answer=level"),
        ([{"prompt": f"Hi {n}"} for n in range(50)], "prompts alone"),
        ([row | {"team": row["team"] if n % 3 else ""} for n, row in enumerate(TICKETS)], "67 of the 200 rows"),
    ],
)
def test_a_refusal_leaves_nothing_behind(init, rows, cause):
    shell, said = init(rows, status=2)
    assert cause in said and not shell.root.exists()


def test_limits_follow_the_rows_unless_the_user_has_set_them(init, tmp_path):
    shell, _ = init([{"text": f"Say {n}", "summary": f"it is said {n} times over by us"} for n in range(50)])
    assert len("it is said 49 times over by us") < settings_of(shell).evaluation.max_new_tokens < 100
    for words, is_raised in ((30, True), (60, False)):
        write_json_lines(tmp_path / "more.jsonl", [{"text": "Say more", "summary": "more " * words}])
        shell("nudgeflow", "data", "add", "examples", tmp_path / "more.jsonl", "--append")
        assert (settings_of(shell).evaluation.max_new_tokens > 5 * words) == is_raised
        params = shell.root / "params.yaml"
        params.write_text(params.read_text().replace("`data add` raises it", "mine"))


def test_adapters_are_chosen_only_where_all_the_weights_do_not_fit(init, tmp_path, monkeypatch):
    from transformers import Qwen3Config

    from nudgeflow.workspace.params import Params

    Qwen3Config(
        hidden_size=2048, intermediate_size=6144, num_hidden_layers=28, num_attention_heads=16, num_key_value_heads=8
    ).save_pretrained(tmp_path / "large")
    for gigabytes, has_adapters in ((80, False), (20, True)):
        monkeypatch.setattr(
            tuning, "machine_for", lambda _, size=gigabytes: Machine(200 * GB, size * GB, True, has_vllm=True)
        )
        params = Params(json.dumps({"model": {"name": str(tmp_path / "large")}, "data": {}, "rl": "off"}).encode())
        tuning._choose_memory(params)
        assert bool(params.settings().model.lora) == has_adapters


@pytest.fixture
def by_hand(template, tmp_path):
    """A workspace whose dataset `d` was not added by `data add`."""
    shell = InProcess(Path(shutil.copytree(template, tmp_path / "team")))
    (shell.root / "params.yaml").write_text("model: {name: 'builtin:tiny'}\ndata:\n  train: d  # mine\n")
    (shell.root / "data/d").mkdir()
    return shell


def test_files_that_were_copied_in_are_inferred_once(by_hand):
    write_json_lines(by_hand.root / "data/d/a.jsonl", TICKETS)
    assert "prompt details; answer team" in by_hand("nudgeflow", "stage", "ingest").stderr
    assert "# mine" in (by_hand.root / "params.yaml").read_text()
    assert by_hand("nudgeflow", "stage", "ingest").stderr.strip() == "ingest: cached"


def test_what_an_earlier_release_guessed_is_written_down(by_hand):
    lines = [f"Gerät {n} geht nicht mehr,{TEAMS[n % 4]},{('low', 'high', 'high')[n % 3]}" for n in range(40)]
    (by_hand.root / "data/d/a.csv").write_bytes("\n".join(["text,group,priority", *lines]).encode("cp1252"))
    assert "--encoding" in by_hand("nudgeflow", "stage", "ingest", status=2).stderr
    manifest = by_hand.root / ".nudgeflow/stages/ingest/0123/manifest.json"
    manifest.parent.mkdir(parents=True)
    write_json(manifest, {"ingredients": {"settings": {"data": {"sources": {"d": {"layout": None}}}}}})
    assert (
        "answer priority; unused group; grader choice; encoding cp1252"
        in by_hand("nudgeflow", "run", "--dry-run").stderr
    )
    assert json.loads(by_hand("nudgeflow", "data", "show", "data/d").stdout.splitlines()[0])["prompt"].startswith(
        "Gerät"
    )


def test_an_encoding_is_that_of_one_file(by_hand, tmp_path):
    for week, options in (("cp1250", ["--encoding", "cp1250"]), ("utf-8", [])):
        (tmp_path / "week.csv").write_bytes(f"text,label\nChci peníze zpět {week},refund\n".encode(week))
        by_hand("nudgeflow", "data", "add", "d", tmp_path / "week.csv", "--append", *options)
    shown = by_hand("nudgeflow", "data", "show", "data/d").stdout.splitlines()
    assert [json.loads(line)["prompt"] for line in shown] == ["Chci peníze zpět cp1250", "Chci peníze zpět utf-8"]


def test_a_flag_need_not_be_repeated_next_week(by_hand, tmp_path):
    write_json_lines(tmp_path / "a.jsonl", [row | {"level": "ab"[n % 3 > 0] * 4} for n, row in enumerate(TICKETS)])
    by_hand("nudgeflow", "data", "add", "d", tmp_path / "a.jsonl", "--column", "answer=level")
    by_hand("nudgeflow", "data", "add", "d", tmp_path / "a.jsonl")
    assert settings_of(by_hand).data.source("d").columns["answer"] == "level"
