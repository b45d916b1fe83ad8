"""Which settings the webhook goes by when a run fails."""

import os

import pytest
from inprocess import InProcess
from loopback import webhook_of

from nudgeflow.errors import InputError
from nudgeflow.pipeline.overrides import resolve_run


@pytest.fixture
def shell(tmp_path):
    (tmp_path / "params.yaml").write_text("data: {train: sample}")
    return InProcess(tmp_path)


@pytest.mark.parametrize(
    ("overrides", "told"), [(["sede=1"], 1), (["sede=1", "notify.events=[]"], 0), (["notify=3"], 1), (["seed=["], 1)]
)
def test_bad_settings_are_told_unless_a_sound_notify_section_says_not_to(shell, overrides, told):
    with webhook_of(shell) as messages, shell.inside(), pytest.raises(InputError), resolve_run(overrides):
        pytest.fail("The settings were accepted.")
    assert len(messages) == told


def test_a_failure_is_told_once_and_by_the_settings_that_the_run_began_with(shell):
    with webhook_of(shell) as messages:
        shell.environment["TEAM_HOOK"] = shell.environment["NUDGEFLOW_WEBHOOK_URL"]
        with shell.inside(), pytest.raises(RuntimeError):
            del os.environ["NUDGEFLOW_WEBHOOK_URL"]
            overrides = ["notify.webhook_variable=TEAM_HOOK"]
            with resolve_run(overrides), resolve_run(overrides) as pipeline:
                pipeline.workspace.params.write_text("half: [edited")
                raise RuntimeError("out of luck")
    assert messages == [{"event": "failed", "text": "Retraining failed. out of luck"}]
