"""Records a small workspace, for test_stored.py to open in every later release. Run it when a stored format changes:

    python tests/compatibility/record.py /srv/team tests/compatibility/format-2.tar.xz

The folder must be new, and its path ends up in the archive. Never replace an archive that has been released.
"""

import json
import shutil
import sqlite3
import sys
import tarfile
from contextlib import closing
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from shell import Shell

PARAMS = """\
model: {name: micro}
compute: {device: cpu, precision: float32, threads: 1}
sample_data: {style: sums, rows: 120}
data: {train: sample}
sft: {learning_rate: 1.0e-2, epochs: 8}
rl:
  prompts_per_step: 2
  group_size: 2
  max_new_tokens: 24
  phases:
    - {name: intervention, method: mintrl, steps: 1}
    - {name: replay, method: rrl, steps: 1}
evaluation: {max_new_tokens: 24, phases: none}
gate: {min_problems: 2, min_gain: -1}
"""
# Kept in the archive, so that it stays a program written against this release. It stops after the step it is given.
TRAIN = """\
import sys
from pathlib import Path

from nudgeflow.config.model import ComputeSettings, ModelSettings
from nudgeflow.config.rewards import RewardSettings
from nudgeflow.config.training import Phase
from nudgeflow.problem import Problem
from nudgeflow.rewards.graders import open_grader
from nudgeflow.training import Job, train_rl


def report(step, steps, metrics):
    print(step)
    if str(step) in sys.argv:
        sys.exit()


compute = ComputeSettings(device="cpu", precision="float32", checkpoint_seconds=0)
model = ModelSettings(name="micro")
job = Job(model=model, output=Path("out"), compute=compute, checkpoints=Path("saved"), report=report)
problems = [Problem(id=str(n), prompt=f"{n}+1", answer=str(n + 1), solution=f"{n}+1={n + 1}") for n in range(8)]
with open_grader(RewardSettings()) as grader:
    print(train_rl(job, Phase(method="rrl", steps=3, max_new_tokens=8), problems, grader)["rollouts"])
"""


def save_micro_model(folder):
    from transformers import LlamaConfig, LlamaForCausalLM

    from nudgeflow.models.tiny import tiny_tokenizer

    tokenizer = tiny_tokenizer()
    shape = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = LlamaConfig(
        **shape, vocab_size=len(tokenizer), tie_word_embeddings=True, bos_token_id=None, eos_token_id=0
    )
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def use(shell):
    """Two promotions and an unfinished training."""
    shell("nudgeflow", "init", ".", "--recipe", "smoke")
    save_micro_model(shell.root / "micro")
    (shell.root / "params.yaml").write_text(PARAMS)
    (shell.root / "train.py").write_text(TRAIN)
    runs = [shell.json("run"), shell.json("run", "--set", "rl.phases=[]")]
    shell("python", "train.py", "2")
    told = {"root": str(shell.root), "runs": runs, "lineage": shell.json("lineage")}
    (shell.root / "told.json").write_text(json.dumps(told))


def shrink(root):
    """Without Prefect's history and the validation pages' fonts. MLflow's database becomes text."""
    state = root / ".nudgeflow"
    for folder in (state / "prefect", root / ".git/hooks", root / ".dvc/tmp", *state.glob("**/data_docs/static")):
        shutil.rmtree(folder)
    for path in state.glob("stages/validate/*/manifest.json"):
        manifest = json.loads(path.read_text())
        for table in ("files", "sizes"):
            manifest[table] = {name: value for name, value in manifest[table].items() if "/static/" not in name}
        path.write_text(json.dumps(manifest))
    with closing(sqlite3.connect(state / "mlflow/mlflow.db")) as database:
        (state / "mlflow/mlflow.sql").write_text("\n".join(database.iterdump()))
    (state / "mlflow/mlflow.db").unlink()


def pack(root, archive):
    """Without the path of this checkout, which MLflow notes."""
    for path in [root / ".nudgeflow/mlflow/mlflow.sql", *root.glob(".nudgeflow/**/MLmodel")]:
        path.write_text(path.read_text().replace(str(Path(__file__).resolve().parents[2]), "/srv/nudgeflow"))
    with tarfile.open(archive, "w:xz") as packed:
        packed.add(root, ".")


if __name__ == "__main__":
    root, archive = map(Path, sys.argv[1:])
    root.mkdir(parents=True)
    use(Shell(root))
    shrink(root)
    pack(root, archive)
