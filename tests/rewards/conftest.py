import pytest

from nudgeflow.config.rewards import RewardSettings
from nudgeflow.rewards.graders import open_grader


@pytest.fixture(scope="session")
def grader():
    with open_grader(RewardSettings(workers=1, max_error_rate=1)) as opened:
        yield opened
