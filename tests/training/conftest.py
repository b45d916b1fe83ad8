import pytest
import sums

from nudgeflow.config.training import SftSettings
from nudgeflow.training import train_sft


@pytest.fixture(scope="session")
def problems(tmp_path_factory):
    return sums.sum_problems(tmp_path_factory.mktemp("data"), 600)


@pytest.fixture(scope="session")
def sft(tmp_path_factory, problems):
    """The output of a short SFT run: the model solves about a quarter of the problems."""
    output = tmp_path_factory.mktemp("sft")
    settings = SftSettings(learning_rate=5e-3, epochs=4, batch_size=16, warmup_steps=10)
    train_sft(sums.job(output), settings, problems)
    return output
