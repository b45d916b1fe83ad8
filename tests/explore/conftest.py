import pytest

from nudgeflow.config.model import ModelSettings
from nudgeflow.config.rewards import RewardSettings
from nudgeflow.models.chat import Chat
from nudgeflow.rewards.graders import open_grader


@pytest.fixture(scope="session")
def chat():
    return Chat(ModelSettings(name="builtin:tiny"))


@pytest.fixture(scope="session")
def grader():
    with open_grader(RewardSettings(workers=1)) as opened:
        yield opened
