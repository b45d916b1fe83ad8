"""An image that the policy is shown."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from PIL import Image


@dataclass(frozen=True, eq=False)
class Frame:
    """Compared by identity, so that requests with the same token ids but different images are never equal."""

    pixels: np.ndarray  # height, width and RGB, in bytes
    instruction: str = ""
    marks: Mapping[str, Sequence[int]] = field(default_factory=dict)  # what some processors say of each prompt token


def to_png(pixels: np.ndarray) -> bytes:
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def from_file_bytes(content: bytes) -> np.ndarray:
    return np.asarray(Image.open(io.BytesIO(content)).convert("RGB"))


def film(frames: Sequence[np.ndarray]) -> str:
    """An animated PNG in base64, which holds its last frame a moment."""
    first, *others = images = [Image.fromarray(pixels) for pixels in frames]
    for image in images:
        image.thumbnail((160, 160))
    durations = [max(60, min(400, 4000 // len(images)))] * len(others) + [1200]
    first.save(
        file := io.BytesIO(), "PNG", save_all=True, append_images=others, duration=durations if others else 0, loop=0
    )
    return base64.b64encode(file.getvalue()).decode()
