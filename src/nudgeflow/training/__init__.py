"""The one training loop, and what runs on it: `train_sft` and `train_rl`. Needs no Prefect, MLflow or DVC.

Start at `RlTrainer.step` in rl.py, which `run_loop` in loop.py repeats.
"""

from nudgeflow.training.export import export_model
from nudgeflow.training.job import Job, PhaseInputs
from nudgeflow.training.rl import train_rl
from nudgeflow.training.sft import train_sft

__all__ = ["Job", "PhaseInputs", "export_model", "train_rl", "train_sft"]
