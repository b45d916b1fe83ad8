"""Demonstrations in our Parquet, from Minari's own writer, and in LeRobot's layout."""

import json

import av
import gymnasium
import minari
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from inprocess import InProcess
from minari.data_collector import EpisodeBuffer

from nudgeflow.config.actions import ActionRange
from nudgeflow.data.demonstrations.files import read_steps, stored_range, write_demonstrations
from nudgeflow.data.demonstrations.importers import Choices, read_episodes
from nudgeflow.envs.gridworld import expert_steps
from nudgeflow.errors import InputError
from nudgeflow.models.frame import from_file_bytes
from nudgeflow.problem import read_problems


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    shell = InProcess.init(tmp_path_factory.mktemp("demonstrations"), "smoke")
    environment = {"kind": "gymnasium", "factory": "nudgeflow.envs.gridworld:Gridworld", "training_seeds": 50}
    params = {"model": {"name": "builtin:vision"}, "data": {"train": "demos"}, "environment": environment}
    (shell.root / "params.yaml").write_text(json.dumps(params))
    return shell


def imported(shell, *arguments):
    shell("nudgeflow", "data", "import", "demos", *arguments)
    return list(read_steps(shell.root / "data/demos/demonstrations.parquet"))


def prepared(shell, *files):
    shell("nudgeflow", "data", "add", "demos", *files)
    return shell.run_until("prepare")


def test_a_dataset_that_minari_wrote_is_imported_without_loss(workspace, tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    frames = np.random.default_rng(0).integers(256, size=(2, 4, 24, 24, 3), dtype=np.uint8)
    ends = {"rewards": [0, 0, 1], "terminations": [False, False, True], "truncations": [False] * 3}
    buffers = [
        EpisodeBuffer(
            seed=7 + n, observations={"image": list(frames[n]), "mission": ["go"] * 4}, actions=[n, 2, 3], **ends
        )
        for n in range(2)
    ]
    spaces = gymnasium.spaces
    seen = spaces.Dict(image=spaces.Box(0, 255, (24, 24, 3), np.uint8), mission=spaces.Text(9))
    with pytest.warns(UserWarning):  # of its missing author
        minari.create_dataset_from_buffers(
            "grid/made-v0", buffers, observation_space=seen, action_space=spaces.Discrete(4)
        )
    steps = imported(workspace, tmp_path / "grid/made-v0")
    assert [(each["episode"], each["seed"], each["action"]) for each in steps[2:4]] == [(0, 7, 3), (1, 8, 1)]
    assert np.array_equal([from_file_bytes(each["image"]) for each in steps], frames[:, :3].reshape(6, 24, 24, 3))
    assert {each["instruction"] for each in steps} == {"go"}


def write_lerobot(root):
    """Two episodes of five frames in one video. Frame n is grey at 20 n."""
    for folder in ("meta/episodes/chunk-000", "data/chunk-000", "videos/top/chunk-000"):
        (root / folder).mkdir(parents=True)
    info = {"codebase_version": "v3.0", "fps": 10, "features": {"top": {"dtype": "video"}, "wrist": {"dtype": "video"}}}
    info["data_path"] = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
    info["video_path"] = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
    (root / "meta/info.json").write_text(json.dumps(info))
    pd.DataFrame({"task_index": [0, 1]}, index=["lift", "push"]).to_parquet(root / "meta/tasks.parquet")
    places = {f"{part}/{index}_index": 0 for part in ("data", "videos/top") for index in ("chunk", "file")}
    episodes = {"episode_index": [0, 1], "videos/top/from_timestamp": [0, 0.5], **places}
    pd.DataFrame(episodes).to_parquet(root / "meta/episodes/chunk-000/file-000.parquet")
    rows = [
        {
            "episode_index": n // 5,
            "frame_index": n % 5,
            "timestamp": n % 5 / 10,
            "task_index": n // 5,
            "action": [n, -n],
        }
        for n in range(10)
    ]
    pd.DataFrame(rows).to_parquet(root / "data/chunk-000/file-000.parquet")
    with av.open(str(root / "videos/top/chunk-000/file-000.mp4"), "w") as video:
        stream = video.add_stream("mpeg4", rate=10, width=32, height=32)
        frames = [av.VideoFrame.from_ndarray(np.full((32, 32, 3), 20 * n, np.uint8)) for n in range(10)]
        for frame in [*frames, None]:
            video.mux(stream.encode(frame))


def test_lerobot_frames_are_found_by_their_time(workspace, tmp_path):
    write_lerobot(tmp_path)
    assert "top, wrist" in workspace("nudgeflow", "data", "import", "demos", tmp_path, status=2).stderr
    steps = imported(workspace, tmp_path, "--image", "top")
    assert [round(from_file_bytes(each["image"]).mean() / 20) for each in steps] == list(range(10))
    assert [(each["instruction"], each["action"]) for each in steps[4:6]] == [("lift", [4, -4]), ("push", [5, -5])]
    assert stored_range(workspace.root / "data/demos/demonstrations.parquet").high == pytest.approx((8.91, -0.09))
    with pytest.raises(InputError, match="environment takes one of 0 to 3"):
        workspace.run_until("prepare")


def test_lerobot_episodes_are_found_in_whichever_file_holds_them(tmp_path):
    write_lerobot(tmp_path)
    info = json.loads((tmp_path / "meta/info.json").read_text())
    info["features"]["actions"] = {"dtype": "float32"}
    (tmp_path / "meta/info.json").write_text(json.dumps(info))
    first, second = (tmp_path / f"data/chunk-000/file-00{n}.parquet" for n in (0, 1))
    frames = pd.read_parquet(first).rename(columns={"action": "actions"})
    frames[:5].to_parquet(first)
    with pytest.raises(InputError, match=r"Episode 1 .* only one of"):
        list(read_episodes([tmp_path], Choices("top")))
    frames[5:].drop(7).to_parquet(second)
    with pytest.raises(InputError, match=r"Episode 1 .* frames missing"):
        list(read_episodes([tmp_path], Choices("top")))
    frames[5:].to_parquet(second)
    steps = read_episodes([tmp_path], Choices("top"))
    assert [(each["episode"], each["action"][0]) for each in steps] == [(n // 5, n) for n in range(10)]


def test_splits_go_by_seed_whatever_the_order_and_spelling_of_the_file(workspace, tmp_path):
    write_demonstrations(tmp_path / "clean.parquet", expert_steps(60))
    folder = prepared(workspace, tmp_path / "clean.parquet").folder("prepare")
    sets = {name: list(read_problems(folder / f"{name}.jsonl")) for name in ("sft", "train", "validation", "holdout")}
    demonstrated = {alias for each in sets["sft"] for alias in each.aliases}
    train, validation, holdout = ({each.id for each in sets[name]} for name in ("train", "validation", "holdout"))
    assert 40 < len(demonstrated) < 60 and demonstrated & train
    assert not (demonstrated | train) & (validation | holdout) and not validation & holdout

    table = pd.read_parquet(tmp_path / "clean.parquet").sample(frac=1, random_state=0).rename(columns=str.title)
    table["Image"] = [{"bytes": each, "path": None} for each in table["Image"]]
    table.to_parquet(tmp_path / "clean.parquet")
    again = read_problems(prepared(workspace, tmp_path / "clean.parquet").folder("prepare") / "sft.jsonl")
    assert sorted(again, key=lambda each: each.id) == sorted(sets["sft"], key=lambda each: each.id)


def test_a_faulty_step_costs_its_episode_and_too_many_stop_the_run(workspace, tmp_path):
    steps = list(expert_steps(40))
    write_demonstrations(tmp_path / "a.parquet", [steps[0] | {"image": b"junk"}, *steps[1:]])
    result = prepared(workspace, tmp_path / "a.parquet").finished["validate"].result
    assert "a.parquet, row 1: the image cannot be read" in result["warnings"][0]
    write_demonstrations(tmp_path / "a.parquet", [each for each in steps if each["step"] != 1])
    with pytest.raises(InputError, match="steps are missing or repeated"):
        prepared(workspace, tmp_path / "a.parquet")


def test_files_that_disagree_or_lack_a_column_are_refused(workspace, tmp_path):
    for name, count in (("a", 4), ("b", 5)):
        write_demonstrations(tmp_path / f"{name}.parquet", expert_steps(3), ActionRange(discrete=count))
    with pytest.raises(InputError, match=r"a\.parquet has 4 discrete actions, but .*b\.parquet has 5"):
        prepared(workspace, tmp_path / "a.parquet", tmp_path / "b.parquet")
    pq.write_table(pq.read_table(tmp_path / "a.parquet").drop_columns("action"), tmp_path / "a.parquet")
    with pytest.raises(InputError, match="no column 'action'"):
        prepared(workspace, tmp_path / "a.parquet")
