"""Atomic checkpoints: tensors in safetensors, or sharded by torch.distributed.checkpoint; the rest in JSON."""

import json
import logging
import os
import shutil
import zlib
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from nudgeflow.errors import InputError
from nudgeflow.training.world import World

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
INDEX, STATE, TENSORS = "index.json", "state.json", "tensors.safetensors"
KEPT = 2  # the one before stands in if the newest is damaged


class Checkpoints:
    def __init__(self, folder: Path, identity: str, world: World) -> None:
        """`identity` stands for the data and settings. A checkpoint made under another is refused."""
        self.folder, self.identity, self.world = folder, identity, world

    def save(self, step: int, tensors: dict[str, Tensor], state: dict[str, Any]) -> None:
        draft, final = self.folder / "draft", self.folder / f"step-{step:09d}"
        if self.world.is_main:
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(parents=True)
        self.world.gather(None)
        if self.world.sharded:
            from torch.distributed.checkpoint.state_dict_saver import save

            save(tensors, checkpoint_id=draft)
        else:
            save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, draft / TENSORS)
        if self.world.is_main:
            (draft / STATE).write_text(json.dumps(state))
            checksums = {path.name: _checksum(path, flush=True) for path in draft.iterdir()}
            index = {"format_version": FORMAT_VERSION, "identity": self.identity, "checksums": checksums}
            (draft / INDEX).write_text(json.dumps(index))
            shutil.rmtree(final, ignore_errors=True)
            draft.rename(final)
            for old in self._newest_first()[KEPT:]:
                shutil.rmtree(old)
        self.world.gather(None)

    def restore(self, tensors: dict[str, Tensor]) -> dict[str, Any] | None:
        """Fill the tensors from the newest sound checkpoint, and return its state."""
        found = self.world.gather(self._newest_sound() if self.world.is_main else None)[0]
        if found is None:
            return None
        index = json.loads((found / INDEX).read_text())
        if index["format_version"] > FORMAT_VERSION:
            raise InputError(f"{found} was written by a newer nudgeflow. Upgrade, or delete it to start over.")
        if index["identity"] != self.identity or (TENSORS in index["checksums"]) == self.world.sharded:
            raise InputError(f"{found} comes from other data or settings. Restore those, or delete it to start over.")
        if self.world.sharded:
            from torch.distributed.checkpoint.state_dict_loader import load

            load(tensors, checkpoint_id=found)
        else:
            with safe_open(found / TENSORS, "pt") as stored:
                for name, tensor in tensors.items():
                    tensor.copy_(stored.get_tensor(name))
        return dict(json.loads((found / STATE).read_text()))

    def _newest_first(self) -> list[Path]:
        return sorted(self.folder.glob("step-*"), reverse=True)

    def _newest_sound(self) -> Path | None:
        for checkpoint in self._newest_first():
            try:
                checksums = json.loads((checkpoint / INDEX).read_text())["checksums"]
                if all(_checksum(checkpoint / name) == expected for name, expected in checksums.items()):
                    return checkpoint
            except (OSError, ValueError, KeyError):
                pass
            log.warning("%s is damaged; going back to the checkpoint before it.", checkpoint)
            shutil.rmtree(checkpoint)
        return None


def _checksum(path: Path, flush: bool = False) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            checksum = zlib.crc32(block, checksum)
        if flush:
            os.fsync(file.fileno())
    return checksum
