"""Times our side and each setting of a peer, one after the other and each in a fresh process."""

import multiprocessing
import sys
import tempfile
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from benchmarks.workloads import now
from nudgeflow.config.model import ComputeSettings
from nudgeflow.models.hardware import pick_hardware
from nudgeflow.system.commands import quieten_dependencies

Figures = dict[str, Any]  # with `seconds`


def isolated(side: Callable[[], Figures]) -> Figures:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), quieten_dependencies) as pool:
        return pool.submit(side).result()


def compare(ours: Callable[[], Figures], peers: Mapping[str, Callable[[], Figures]]) -> Figures:
    """The fastest peer counts. One that fails, as for lack of memory, is named in the result."""
    own, tried = isolated(ours), {}
    print("ours", own, file=sys.stderr, flush=True)
    for name, peer in peers.items():
        try:
            tried[name] = isolated(peer)
        except Exception as error:
            tried[name] = {"failed": repr(error)[:300]}
        print(name, tried[name], file=sys.stderr, flush=True)
    if not (timed := {name: each["seconds"] for name, each in tried.items() if "seconds" in each}):
        raise SystemExit(f"No peer ran. Ours gave {own}.")
    best = min(timed, key=timed.__getitem__)
    return {"ratio": round(timed[best] / own["seconds"], 2), "against": best, "ours": own, "peers": tried}


def trl_step_seconds(kind: str, model: str, rows: list[Any], options: dict[str, Any], **arguments: Any) -> list[float]:
    """Of each step of TRL's `kind` of trainer. Like ours, it keeps float32 weights and computes in bfloat16."""
    import trl
    from datasets import Dataset
    from transformers import PrinterCallback, TrainerCallback

    marks, hardware = list[float](), pick_hardware(ComputeSettings())

    class Stopwatch(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            marks.append(now())

        on_step_end = on_step_begin

    precision = {"model_init_kwargs": {"dtype": torch.float32}, "bf16": hardware.dtype == torch.bfloat16}
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    plain = {"use_cpu": hardware.device.type == "cpu", "gradient_checkpointing": False, "num_train_epochs": 1}
    with tempfile.TemporaryDirectory() as folder:
        config = getattr(trl, f"{kind}Config")(output_dir=folder, **precision | quiet | plain | options)
        trainer = getattr(trl, f"{kind}Trainer")(
            model, args=config, train_dataset=Dataset.from_list(rows), callbacks=[Stopwatch()], **arguments
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return [end - begin for begin, end in zip(marks[::2], marks[1::2], strict=True)]


def in_micro_batches(step_rows: int, size: int) -> dict[str, int]:
    return {"per_device_train_batch_size": size, "gradient_accumulation_steps": step_rows // size}
