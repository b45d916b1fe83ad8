"""One real run, with --set and data that was never committed, followed back from its model version."""

import hashlib
import json
import re
import shutil
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from inprocess import InProcess
from playwright.sync_api import expect, sync_playwright
from shell import Shell

from nudgeflow.data.generator import write_sample_data
from nudgeflow.pipeline.pipeline import Pipeline
from nudgeflow.report.markdown import markdown_summary
from nudgeflow.system.files import read_json_lines, write_json_lines

pytestmark = pytest.mark.slow

OVERRIDES = ["data.train=mine", "seed=7", "rl.phases=[{name: judged, method: mintrl, steps: 3}]", "gate.min_gain=-1"]
TOPICS = ["<img src=x> & <b>sums</b>", "plain"]
COMMIT = ("git", "-c", "user.name=t", "-c", "user.email=t@localhost", "commit", "-m")
CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
PATIENCE_MS = 300_000
NO_ASSISTANT = "if (window === top) localStorage.setItem('mlflow.assistant.fab.autoOpenedOnFirstLoad_v1', 'true')"


def add_data(shell, file, seed):
    write_sample_data(file, "sums", 600, seed)
    write_json_lines(file, [row | {"topic": TOPICS[n % 2]} for n, row in enumerate(read_json_lines(file))])
    shell("nudgeflow", "data", "add", "mine", str(file))


@pytest.fixture(scope="module")
def shell(tmp_path_factory):
    shell, outside = InProcess.init(tmp_path_factory.mktemp("a workspace")), tmp_path_factory.mktemp("outside")
    shell("dvc", "remote", "add", "--default", "storage", str(outside / "remote"))
    shell(*COMMIT, "Add a remote", "--all")
    add_data(shell, outside / "mine.jsonl", seed=1)
    shell("dvc", "push", "data/mine.dvc")
    return shell


@pytest.fixture(scope="module")
def run(shell):
    return shell.json("run", *(word for override in OVERRIDES for word in ("--set", override)))


@pytest.fixture(scope="module")
def lineage(shell, run):
    return shell.json("lineage")


@contextmanager
def mlflow_page(shell, runs=False):
    """The version's page, or the one that `ui` opens, in a browser that reaches only loopback."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    ui = shell.start("nudgeflow", "ui", "--no-browser")
    try:
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)
            context = browser.new_context(viewport={"width": 1500, "height": 1000})
            context.set_default_timeout(PATIENCE_MS)
            expect.set_options(timeout=PATIENCE_MS)
            context.route(lambda url: urlsplit(url).hostname != "127.0.0.1", lambda route: route.abort())
            context.add_init_script(NO_ASSISTANT)
            page = context.new_page()
            home, _, first = (ui.stdout.readline().split()[-1] for _ in range(3))
            page.goto(first if runs else f"{home}/#/models/nudgeflow/versions/1")
            yield page
    finally:
        ui.terminate()
        ui.communicate(timeout=120)


def follow(page, link):
    """MLflow opens a description's links in new tabs."""
    with page.expect_popup() as opened:
        page.get_by_role("link", name=link, exact=True).click()
    return opened.value


def test_lineage_has_the_settings_and_data_that_were_never_committed(shell, run, lineage):
    assert (lineage["git_commit"], lineage["git_dirty"]) == (shell("git", "rev-parse", "HEAD").stdout.strip(), True)
    assert (lineage["params"]["seed"], lineage["settings"]["data"]["train"]) == (7, "mine")
    assert lineage["datasets"][0]["dvc_hash"] in (shell.root / "data/mine.dvc").read_text()
    assert lineage["prefect_flow_run_url"] == f"http://127.0.0.1:4200/runs/flow-run/{lineage['prefect_flow_run_id']}"
    assert run["model"]["weights_sha256"] in lineage["reproduce"]


def test_a_dataset_names_the_models_that_were_trained_on_it(shell, lineage):
    row = shell("nudgeflow", "lineage", "--dataset", "mine").stdout.splitlines()[2]
    assert row.split() == ["nudgeflow", "1", "champion", lineage["datasets"][0]["dvc_hash"]]
    assert "Some were on: mine." in shell("nudgeflow", "lineage", "--dataset", "it's unused").stdout
    assert "--dataset" in shell("nudgeflow", "lineage", "nudgeflow@1", "--dataset", "mine", status=2).stderr


def test_the_run_has_its_report_and_a_summary(shell, run):
    assert "report.html" in [artifact.path for artifact in shell.mlflow.list_artifacts(run["mlflow"]["run_id"])]
    assert "Reward of unaided rollouts" in Path(run["report"]).read_text()
    assert "## Scores on holdout" in markdown_summary(run)


def test_a_person_clicks_from_the_version_to_its_dataset_and_its_report(shell, run, lineage, tmp_path):
    with mlflow_page(shell) as version:
        expect(version.get_by_text(lineage["git_commit"])).to_be_visible()
        expect(version.get_by_role("link", name="Prefect run")).to_have_attribute(
            "href", lineage["prefect_flow_run_url"]
        )
        version.screenshot(path=tmp_path / "version.png")

        with follow(version, "mine") as page:
            expect(page.frame_locator("iframe").get_by_role("row", name="mine.jsonl 600")).to_be_visible()
            expect(page.frame_locator("iframe").get_by_text(TOPICS[0]).first).to_be_visible()
            page.screenshot(path=tmp_path / "rows.png")
            page.get_by_role("tab", name="Overview").click()
            page.get_by_text(f"mine ({lineage['datasets'][0]['dvc_hash']})").click()
            expect(page.get_by_role("dialog").get_by_text("data/mine")).to_be_visible()
            expect(page.get_by_role("dialog").get_by_text("600 rows")).to_be_visible()
            page.screenshot(path=tmp_path / "dataset.png")
        with follow(version, "validation report") as page:
            expect(page.frame_locator("iframe").locator("body")).to_contain_text("Successful Expectations")
            page.screenshot(path=tmp_path / "validation.png")
        with follow(version, "Settings and how to reproduce") as page:
            expect(page.locator("body")).to_contain_text("seed: 7")
        with follow(version, "Rollouts") as page:
            expect(page.get_by_role("columnheader", name="corrections")).to_be_visible()

        page = follow(version, "Report")
        report = page.frame_locator("iframe")
        expect(report.locator("#verdict")).to_contain_text(run["gate"]["reason"])
        page.screenshot(path=tmp_path / "report.png")
        report.get_by_text("The final model by topic").first.click()
        expect(report.get_by_text(TOPICS[0]).first).to_be_visible()
        opened = report.locator("#rollouts details[open]")
        expect(opened.locator("del").first).to_have_css("text-decoration-line", "line-through")
        authors = [opened.locator(f".{author}").first for author in ("policy", "corrector")]
        assert len({each.evaluate("span => getComputedStyle(span).backgroundColor") for each in authors}) == 2


def test_the_first_screen_has_the_runs_with_their_verdicts_and_scores(shell, run):
    with mlflow_page(shell, runs=True) as page:
        page.get_by_role("link", name="v1 promoted").click()
        metrics = page.get_by_role("link", name=re.compile(r"^(score|reward|\w+\/.+)$"))
        expect(metrics.nth(0)).to_have_text("score")
        expect(metrics.nth(1)).to_have_text("reward")
        page.goto(page.url.partition("#")[0] + "#/models/nudgeflow")
        for tag, value in (("outcome", "promoted"), ("score", "%"), ("gain", "over base")):
            expect(page.get_by_role("status", name=tag)).to_contain_text(value)


def test_a_fault_in_the_report_loses_no_version(shell, run, monkeypatch):
    from nudgeflow.pipeline.runner import execute_stage

    monkeypatch.chdir(shell.root)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    pipeline = Pipeline.load([*OVERRIDES, "gate.min_problems=2"])
    assert all(pipeline.find(stage) for stage in pipeline.stages[:-3])
    rollouts = pipeline.folder("rl:judged") / "rollouts.jsonl"
    intact = rollouts.read_bytes()

    def run_stages(*names):
        return [execute_stage(pipeline, pipeline.stage(name), {}) for name in names][-1]

    rollouts.write_bytes(b"?" + intact[1:])
    failed = run_stages("evaluate", "gate", "register")
    rollouts.write_bytes(intact)
    assert "The report failed" in failed.notes[0]
    version = shell.mlflow.get_model_version_by_alias("nudgeflow", "champion")
    assert int(version.version) == failed.result["version"] == 2
    assert f"/runs/{run['stages'][3]['mlflow_run_id']}) (cached)" in version.description

    for _ in range(2):  # as the note advises
        shutil.rmtree(pipeline.folder("register"))
        mended = run_stages("register")
    assert (mended.result, mended.notes) == (failed.result, [])
    assert "Points above version 1" in (pipeline.folder("register") / "report.html").read_text()
    table = Path(shell.mlflow.download_artifacts(version.run_id, "rollouts.json"))
    assert len(json.loads(table.read_text())["data"]) == len(intact.splitlines())


def test_the_printed_commands_make_the_same_weights_in_a_fresh_clone(shell, run, tmp_path):
    add_data(shell, tmp_path / "later.jsonl", seed=2)
    (shell.root / "params.yaml").write_text("data: {train: mine}\nseed: 99\n")
    shell("git", "add", "--all")
    shell(*COMMIT, "Move on")
    commands = shell("nudgeflow", "lineage", "nudgeflow@1").stdout.partition("the weights' hash.\n")[2]

    clone = Shell(tmp_path / "a clone")
    shell("git", "clone", ".", str(clone.root))
    assert run["model"]["weights_sha256"] in clone("sh", "-c", commands).stdout
    (weights,) = clone.root.glob(".nudgeflow/stages/export/*/model.safetensors")
    assert hashlib.sha256(weights.read_bytes()).hexdigest() == run["model"]["weights_sha256"]
    assert clone.mlflow.search_model_versions() == []
