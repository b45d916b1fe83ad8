"""Atomic checkpoints: each rank's tensors in safetensors, and the rest in JSON. Nothing is pickled."""

import hashlib
import json
import logging
import shutil
import zlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from nudgeflow.config.base import Section
from nudgeflow.config.keyed import unkeyed
from nudgeflow.models.source import fingerprint
from nudgeflow.models.world import World
from nudgeflow.problem import Problem
from nudgeflow.system.errors import InputError
from nudgeflow.system.files import digest_files, digest_value, flush, read_json, rename_durably
from nudgeflow.system.redaction import public
from nudgeflow.training.job import MODEL_FOLDER, Job, PhaseInputs

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
INDEX, STATE = "index.json", "state.json"
KEPT = 2  # the one before stands in if the newest is damaged


class Identity(str):
    """`former` is what the first release wrote for the same run. It hashed the settings that keys leave out, too."""

    former: str | None = None


def run_identity(job: Job, settings: Section, problems: Sequence[Problem], inputs: PhaseInputs) -> str:
    """What a checkpoint must have been made from, to be resumed. Models count by content, as they may move.

    It holds nothing that the stage's key leaves out, or a stage would find a checkpoint and refuse it.
    """
    if not job.checkpoints:
        return ""
    outputs = [inputs.start, inputs.reference]
    models = {output: digest_files(output / MODEL_FOLDER) for output in set(outputs) if output}
    sources = [dict(inputs.weights or {}), *(output and models[output] for output in outputs)]
    model = _chosen(job.model, lambda _: {"name", "revision", "start_from"})
    with suppress(InputError):  # a phase that continues an earlier output does not need the base model
        model["fingerprint"] = fingerprint(job.model.name, job.model.revision)
    # The curve so far and the best weights were measured by it.
    metric = (
        (inputs.metric.pass_mark, inputs.metric.truncated, inputs.metric.max_new_tokens) if inputs.validation else None
    )
    wins = any(map(inputs.metric.counts_wins, inputs.validation))
    present = hashlib.sha256(digest_value(public([job.seed, model, _chosen(settings, unkeyed), metric, wins])).encode())
    present.update(digest_value(sources).encode())
    if inputs.env:
        present.update(getattr(inputs.env, "__qualname__", type(inputs.env).__name__).encode())
    former = hashlib.sha256(digest_value([job.seed, _chosen(job.model), _chosen(settings), *sources]).encode())
    for problem in [*problems, *inputs.demonstrations, *inputs.validation]:
        row = json.dumps(problem.to_dict()).encode()
        present.update(row)
        former.update(row)
    identity = Identity(present.hexdigest())
    # That release had no environments, and scored by mean reward.
    if not (inputs.env or wins or (inputs.validation and inputs.metric.pass_mark)):
        identity.former = former.hexdigest()
    return identity


def _chosen(settings: Section, left_out: Callable[[Section], set[str]] = lambda _: set()) -> dict[str, Any]:
    """Without the defaults, so that a release which adds a setting still resumes older checkpoints."""
    chosen = settings.model_dump(mode="json", exclude_defaults=True, exclude=left_out(settings))
    sections = {name: value for name, value in settings if name in chosen and isinstance(value, Section)}
    parts = {name: _chosen(value, left_out) for name, value in sections.items()}
    return chosen | parts | {"kind": getattr(settings, "kind", None)}


class Checkpoints:
    def __init__(self, folder: Path, identity: str, world: World) -> None:
        """`identity` stands for the data and settings. A checkpoint made under another is refused."""
        self.folder, self.identity, self.world = folder, identity, world
        self._own_file = _file_of(world.rank)

    def save(self, step: int, tensors: dict[str, Tensor], state: dict[str, Any]) -> None:
        draft = self.folder / "draft"
        if self.world.is_main:
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(parents=True)
        self.world.barrier()
        try:
            save_file({name: _shard(tensor).contiguous() for name, tensor in tensors.items()}, draft / self._own_file)
            flush(draft / self._own_file)
            checksums = dict(self.world.gather((self._own_file, _checksum(draft / self._own_file))))
            if self.world.is_main:
                self._publish(draft, step, state, checksums)
        except Exception:
            shutil.rmtree(draft, ignore_errors=True)  # it may be what filled the disk
            raise
        self.world.barrier()

    def restore(self, tensors: dict[str, Tensor]) -> dict[str, Any] | None:
        """Fill the tensors from the newest sound checkpoint, and return its state."""
        found = self.world.from_main(self._newest_sound() if self.world.is_main else None)
        if found is None:
            return None
        index = read_json(found / INDEX)
        if index["format_version"] > FORMAT_VERSION:
            raise InputError(f"{found} was written by a newer nudgeflow. Upgrade, or delete it to start over.")
        if index["identity"] not in (self.identity, getattr(self.identity, "former", None)):
            raise InputError(f"{found} comes from other data or settings. Restore those, or delete it to start over.")
        if index["ranks"] == self.world.size:
            with safe_open(found / self._own_file, "pt") as stored:
                for name, tensor in tensors.items():
                    _shard(tensor).copy_(stored.get_tensor(name))
        else:
            self._reshard(found, index["ranks"], tensors)
        return dict(read_json(found / STATE))

    def _reshard(self, checkpoint: Path, ranks: int, tensors: dict[str, Tensor]) -> None:
        """From the files of another number of ranks. FSDP cuts a tensor's first dimension as `torch.chunk` does."""
        with ExitStack() as stack:
            files = [stack.enter_context(safe_open(checkpoint / _file_of(rank), "pt")) for rank in range(ranks)]
            for name, tensor in tensors.items():
                full = files[0].get_tensor(name)
                if full.shape != tensor.shape:  # otherwise each rank had all of it, as of the value head
                    full = torch.cat([file.get_tensor(name) for file in files]).view(tensor.shape)
                if (own := _shard(tensor)).shape == tensor.shape:
                    own.copy_(full)
                elif own.numel():
                    own.copy_(full.chunk(self.world.size)[self.world.rank])

    def _publish(self, draft: Path, step: int, state: dict[str, Any], checksums: dict[str, int]) -> None:
        (draft / STATE).write_text(json.dumps(state))
        index = {"format_version": FORMAT_VERSION, "identity": self.identity, "ranks": self.world.size}
        (draft / INDEX).write_text(json.dumps(index | {"checksums": checksums | {STATE: _checksum(draft / STATE)}}))
        final = self.folder / f"step-{step:09d}"
        shutil.rmtree(final, ignore_errors=True)
        rename_durably(draft, final)
        for old in self._newest_first()[KEPT:]:
            shutil.rmtree(old)

    def _newest_first(self) -> list[Path]:
        return sorted(self.folder.glob("step-*"), reverse=True)

    def _newest_sound(self) -> Path | None:
        for checkpoint in self._newest_first():
            if not _is_damaged(checkpoint):
                return checkpoint
            log.warning("%s is damaged; going back to the checkpoint before it.", checkpoint)
            shutil.rmtree(checkpoint)
        return None


def _file_of(rank: int) -> str:
    return f"tensors-{rank}.safetensors"


def _is_damaged(checkpoint: Path) -> bool:
    """Any other failure to read is raised: it may pass, and must not cost the checkpoint."""
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        index = read_json(checkpoint / INDEX)
        if index["format_version"] > FORMAT_VERSION:
            return False  # not ours to judge
        return any(_checksum(checkpoint / name) != expected for name, expected in index["checksums"].items())
    return True


def _shard(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor that FSDP may have sharded. It shares the tensor's memory."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            checksum = zlib.crc32(block, checksum)
    return checksum
