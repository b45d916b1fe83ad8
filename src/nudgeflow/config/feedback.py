"""The `feedback:` block: where rated answers are kept, for how long, and how they are learnt from."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from nudgeflow.config.base import Section
from nudgeflow.config.data import DatasetName
from nudgeflow.config.training import OptimiserSettings, SftSettings

DEFAULT_DATASET = "traffic"
RATE_SHARE = 0.6  # of SFT's learning rate
WARMUP_SHARE = 1 / 16  # of the steps


class FeedbackSettings(Section):
    dataset: DatasetName | None = None
    """The dataset of rated answers that runs learn from. The first collection sets it, unless it is `null`."""
    keep_days: int = Field(default=90, ge=1, le=36_500)
    """Older requests are deleted from the log and from that dataset. A model keeps what it has learnt from them."""
    loss: Literal["likelihood", "kto", "imitation"] = "likelihood"
    """The likelihood of each thumb, KTO, or imitation of the answers that were liked."""
    learning_rate: PositiveFloat | None = None
    """AdamW's peak learning rate. By default, six tenths of `sft.learning_rate`."""
    batch_size: PositiveInt = 32
    """Answers in one optimiser step."""
    epochs: PositiveFloat = 1
    """Passes over the ratings that are new to the model."""
    old_rows: NonNegativeFloat = 2
    """The earlier ratings and labelled rows that are mixed in for each new rating, as far as there are so many."""
    kto_beta: PositiveFloat = 0.1
    """For `kto`, the scale of the log-ratios. A higher one keeps the model nearer to its start."""

    def with_rate(self, sft: SftSettings | None) -> "FeedbackSettings":
        rate = self.learning_rate or RATE_SHARE * (sft or SftSettings()).learning_rate
        return self.model_copy(update={"learning_rate": rate})

    def optimiser(self, steps: int) -> OptimiserSettings:
        rate = self.with_rate(None).learning_rate
        assert rate
        return OptimiserSettings(learning_rate=rate, warmup_steps=int(WARMUP_SHARE * steps), decay="linear")
