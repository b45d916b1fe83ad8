"""Atomic checkpoints: the tensors in safetensors files, and the rest in JSON. Nothing is pickled."""

import hashlib
import json
import logging
import os
import shutil
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from nudgeflow.config.base import Section
from nudgeflow.config.keyed import unkeyed
from nudgeflow.errors import InputError
from nudgeflow.models.source import fingerprint
from nudgeflow.models.world import World
from nudgeflow.problem import LabelsOnce, Problem
from nudgeflow.redaction import without_passwords
from nudgeflow.system.files import digest_files, digest_value, read_json, rename_durably
from nudgeflow.system.processes import free_host_bytes
from nudgeflow.training.job import MODEL_FOLDER, Job, PhaseInputs

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
INDEX, STATE = "index.json", "state.json"
KEPT = 2  # if the newest checkpoint is corrupt, the previous one is used
FILE_BYTES = 2**28  # the size of one rank's file, which is built in memory
STAGING_SHARE = 0.4  # the share of free memory that the copy for a background save may take


class Checkpoints:
    def __init__(self, folder: Path, identity: str, world: World) -> None:
        """`identity` stands for the data and settings. A checkpoint made under another is refused."""
        self.folder, self.identity, self.world = folder, identity, world.for_another_thread()
        self._writer, self._writing = ThreadPoolExecutor(1, "checkpoint"), list[Future[None]]()

    def save(self, step: int, tensors: dict[str, Tensor], state: dict[str, Any]) -> None:
        self.wait()
        self._write(step, tensors, json.dumps(state))

    def save_in_background(self, step: int, tensors: dict[str, Tensor], state: dict[str, Any]) -> None:
        """Returns once the tensors are copied to the host's memory. Where that has no room, it saves at once."""
        self.wait()
        needed = sum(local_part(each).nbytes for each in tensors.values()) * int(os.getenv("LOCAL_WORLD_SIZE", "1"))
        if not all(self.world.gather(needed < STAGING_SHARE * free_host_bytes())):
            self.save(step, tensors, state)
            return
        copies = {name: _on_host(tensor) for name, tensor in tensors.items()}
        self._writing.append(self._writer.submit(self._write, step, copies, json.dumps(state)))

    def wait(self) -> None:
        """Waits for a background save, and raises its error if it failed."""
        while self._writing:
            self._writing.pop().result()

    def raise_failure(self) -> None:
        if all(each.done() for each in self._writing):
            self.wait()

    def restore(self, tensors: dict[str, Tensor]) -> dict[str, Any] | None:
        """Fill the tensors from the newest intact checkpoint, and return its state."""
        found = self.world.from_main(self._newest_intact() if self.world.is_main else None)
        if found is None:
            return None
        index = read_json(found / INDEX)
        if index["format_version"] > FORMAT_VERSION:
            raise InputError(f"{found} was written by a newer nudgeflow. Upgrade, or delete it to start over.")
        is_earlier = isinstance(self.identity, Identity) and self.identity.was(index["identity"])
        if index["identity"] != self.identity and not is_earlier:
            raise InputError(f"{found} comes from other data or settings. Restore those, or delete it to start over.")
        if index["format_version"] == 1:
            read_format_1(tensors, found, index["ranks"], self.world)
        else:
            read_tensors(tensors, found, self.world)
        return dict(read_json(found / STATE))

    def _write(self, step: int, tensors: dict[str, Tensor], state: str) -> None:
        draft = self.folder / "draft"
        if self.world.is_main:
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(parents=True)
        self.world.barrier()
        if not all(self.world.gather(draft.is_dir())):
            raise InputError(f"Not every host can see {self.folder}. Put it on a disk that they all share.")
        try:
            write_tensors(tensors, draft, self.world)
            own = {file.name: _checksum(file) for file in files_written(draft, self.world)}
            checksums = dict(self.world.concatenate(list(own.items())))
            if self.world.is_main:
                self._publish(draft, step, state, checksums)
        except Exception:
            shutil.rmtree(draft, ignore_errors=True)  # it may be what filled the disk
            raise
        self.world.barrier()

    def _publish(self, draft: Path, step: int, state: str, checksums: dict[str, int]) -> None:
        (draft / STATE).write_text(state)
        index = {"format_version": FORMAT_VERSION, "identity": self.identity, "ranks": self.world.size}
        (draft / INDEX).write_text(json.dumps(index | {"checksums": checksums | {STATE: _checksum(draft / STATE)}}))
        final = self.folder / f"step-{step:09d}"
        shutil.rmtree(final, ignore_errors=True)
        rename_durably(draft, final)
        for old in self._newest_first()[KEPT:]:
            shutil.rmtree(old)

    def _newest_first(self) -> list[Path]:
        return sorted(self.folder.glob("step-*"), reverse=True)

    def _newest_intact(self) -> Path | None:
        for checkpoint in self._newest_first():
            if not _is_damaged(checkpoint):
                return checkpoint
            log.warning("%s is damaged; going back to the checkpoint before it.", checkpoint)
            shutil.rmtree(checkpoint)
        return None


class Identity(str):
    """A hash of a run. `former` is the first release's hash of it, which also covered the unkeyed settings."""

    former: str | None = None
    with_labels_on_every_row: Callable[[], str]  # the second release's hash, which is slow where labels are many

    def was(self, stored: str) -> bool:
        """Whether an earlier release gave the run that hash in place of this one."""
        return stored != self and stored in (self.former, self.with_labels_on_every_row())


def run_identity(job: Job, settings: Section, problems: Sequence[Problem], inputs: PhaseInputs) -> str:
    """A hash of the run's data, settings and models. A checkpoint is resumed only if it has the same one.

    Models are hashed by content, as they may move. Whatever the stage's key leaves out is left out here too, or a stage
    would find a checkpoint and refuse it.
    """
    if not job.checkpoints:
        return ""
    outputs = [inputs.start, inputs.reference]
    models = {output: digest_files(output / MODEL_FOLDER) for output in set(outputs) if output}
    sources = [dict(inputs.weights or {}), *(output and models[output] for output in outputs)]
    model = _non_default(job.model, lambda _: {"name", "revision", "start_from"})
    with suppress(InputError):  # a phase that continues an earlier output does not need the base model
        model["fingerprint"] = fingerprint(job.model.name, job.model.revision)
    # The saved learning curve and best weights depend on the metric.
    metric = (
        (inputs.metric.pass_mark, inputs.metric.truncated, inputs.metric.max_new_tokens) if inputs.validation else None
    )
    wins = any(map(inputs.metric.counts_wins, inputs.validation))
    shaping = [job.seed, model, _non_default(settings, unkeyed), metric, wins]
    shaping += [inputs.form.model_dump(mode="json")] if inputs.form and inputs.validation else []
    present = hashlib.sha256(digest_value(without_passwords(shaping)).encode())
    present.update(digest_value(sources).encode())
    if inputs.env:
        present.update(getattr(inputs.env, "__qualname__", type(inputs.env).__name__).encode())
    former = hashlib.sha256(
        digest_value([job.seed, _non_default(job.model), _non_default(settings), *sources]).encode()
    )
    rows, labels, without_rows = [*problems, *inputs.demonstrations, *inputs.validation], LabelsOnce(), present.copy()
    for problem in rows:
        row = json.dumps(problem.to_dict() | labels.repeated(problem)).encode()
        present.update(row)
        former.update(row)

    def with_labels_on_every_row() -> str:
        digest = without_rows.copy()
        for problem in rows:
            digest.update(json.dumps(problem.to_dict()).encode())
        return digest.hexdigest()

    identity = Identity(present.hexdigest())
    identity.with_labels_on_every_row = with_labels_on_every_row
    # That release had no environments, and scored by mean reward.
    if not (inputs.env or wins or (inputs.validation and inputs.metric.pass_mark)):
        identity.former = former.hexdigest()
    return identity


def _non_default(settings: Section, left_out: Callable[[Section], set[str]] = lambda _: set()) -> dict[str, Any]:
    """Without the defaults, so that a release which adds a setting still resumes older checkpoints."""
    chosen = settings.model_dump(mode="json", exclude_defaults=True, exclude=left_out(settings))
    sections = {name: value for name, value in settings if name in chosen and isinstance(value, Section)}
    parts = {name: _non_default(value, left_out) for name, value in sections.items()}
    return chosen | parts | {"kind": getattr(settings, "kind", None)}


def local_part(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor that FSDP may have sharded. It shares the tensor's memory."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def write_tensors(tensors: dict[str, Tensor], folder: Path, world: World) -> None:
    """Sharded tensors go into safetensors files that any number of ranks can read."""
    import torch.distributed.checkpoint as dcp

    ends = accumulate(tensor.nbytes // world.size for tensor in tensors.values())
    files = {name: 1 + end // FILE_BYTES for name, end in zip(tensors, ends, strict=True)}
    writer = dcp.HuggingFaceStorageWriter(str(folder), files, save_distributed=True)
    # Otherwise torch copies on a stream of the calling thread's GPU, which is the first, and may save before they end.
    writer.per_thread_copy_ahead = 0
    with _plain_errors():
        dcp.save(tensors, storage_writer=writer, process_group=world.group, no_dist=not world.sharded)


def files_written(folder: Path, world: World) -> list[Path]:
    """The files that this rank wrote."""
    return sorted(folder.glob(f"shard-{world.rank + 1:05d}-*"))


def read_tensors(tensors: dict[str, Tensor], folder: Path, world: World) -> None:
    import torch.distributed.checkpoint as dcp

    reader = dcp.HuggingFaceStorageReader(str(folder))
    with _plain_errors():
        dcp.load(tensors, storage_reader=reader, process_group=world.group, no_dist=not world.sharded)


def read_format_1(tensors: dict[str, Tensor], folder: Path, ranks: int, world: World) -> None:
    """In format 1, each rank wrote a file of its own shards. FSDP cuts the first dimension as `torch.chunk` does."""
    with ExitStack() as stack:
        files = [stack.enter_context(safe_open(folder / f"tensors-{rank}.safetensors", "pt")) for rank in range(ranks)]
        names = set(files[0].keys())
        for name, tensor in tensors.items():
            stored = name if name in names else name.replace(".language_model.", ".")  # loaded without its tower
            full = files[0].get_tensor(stored)
            if full.shape != tensor.shape:  # otherwise each rank had all of it, as of the value head
                full = torch.cat([file.get_tensor(stored) for file in files]).view(tensor.shape)
            if (own := local_part(tensor)).shape == tensor.shape:
                own.copy_(full)
            elif own.numel():
                own.copy_(full.chunk(world.size)[world.rank])


@contextmanager
def _plain_errors() -> Iterator[None]:
    """torch wraps each rank's error in a BaseException, which would hide a full disk."""
    from torch.distributed.checkpoint import CheckpointException

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield
    except CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from None


def _is_damaged(checkpoint: Path) -> bool:
    """Other read errors are raised, since they may be temporary, and a damaged checkpoint is deleted."""
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        index = read_json(checkpoint / INDEX)
        if index["format_version"] > FORMAT_VERSION:
            return False  # `restore` refuses a newer format
        return any(_checksum(checkpoint / name) != expected for name, expected in index["checksums"].items())
    return True


def _on_host(tensor: Any) -> Tensor:
    copy = local_part(tensor).to("cpu", copy=True)
    # Not `from_local`, which would move the copy back to the device.
    return type(tensor)(copy, tensor._spec, requires_grad=False) if hasattr(tensor, "to_local") else copy


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            checksum = zlib.crc32(block, checksum)
    return checksum
