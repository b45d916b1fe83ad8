"""The code that MLflow stores beside a registered action policy. It must never import nudgeflow."""

import base64
import hashlib
import io
import json
import re
from pathlib import Path
from typing import Any

import mlflow
import numpy as np
import torch
from mlflow.pyfunc.model import PythonModel
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor


class ActionPolicy(PythonModel):
    """Gives an action for each `{image, instruction}`, or a list of them if it acts in chunks.

    An image is an array of height, width and RGB, or a PNG or JPEG file's bytes, plain or in base64.
    """

    _skip_type_hint_validation = True

    def load_context(self, context: Any) -> None:
        folder = context.artifacts["model"]
        trusted = (context.model_config or {}).get("trust_remote_code") is True  # whoever loads it must opt in
        if expected := (context.model_config or {}).get("weights_sha256"):
            digest = hashlib.sha256()
            for shard in sorted(Path(folder).glob("*.safetensors")):
                digest.update(shard.read_bytes())
            if digest.hexdigest() != expected:
                raise ValueError("These weights are damaged: their hash is not that of the scored ones.")
        stored = json.loads(Path(folder, "action_codec.json").read_text())
        self.codec, self.token_ids, self.prompt = stored["codec"], stored["token_ids"], stored["prompt"]
        self.processor: Any = AutoProcessor.from_pretrained(folder, trust_remote_code=trusted)
        model: Any = AutoModelForImageTextToText.from_pretrained(folder, trust_remote_code=trusted)
        self.model = model.to("cuda" if torch.cuda.is_available() else "cpu")
        self.control = "|".join(map(re.escape, self.processor.tokenizer.get_added_vocab())) or "(?!)"

    def predict(self, context: Any, model_input: Any, params: Any = None) -> Any:
        rows = model_input.to_dict("records") if hasattr(model_input, "iloc") else model_input
        rows = [rows] if isinstance(rows, dict) else rows
        if not all(isinstance(row, dict) and {"image", "instruction"} <= row.keys() for row in rows):
            raise ValueError("Each input needs an `image` and an `instruction`.")
        return [self._act(_image(row["image"]), str(row["instruction"]), params["temperature"]) for row in rows]

    def _act(self, image: Image.Image, instruction: str, temperature: float) -> Any:
        """As in training, a control token that the instruction spells stays text."""
        text = self.prompt.replace("{instruction}", re.sub(f"(?={self.control}).", r"\g<0> ", instruction))
        inputs = self.processor(text=[text], images=[[image]], return_tensors="pt", add_special_tokens=False)
        low, high, chunk = np.array(self.codec["low"]), np.array(self.codec["high"]), self.codec["chunk"]
        length, sampling = chunk * (len(low) or 1), {"temperature": temperature, "top_k": 0} if temperature else {}
        tokens = self.model.generate(
            **inputs.to(self.model.device, self.model.dtype),
            max_new_tokens=length,
            do_sample=bool(sampling),
            prefix_allowed_tokens_fn=lambda *_: self.token_ids,
            **sampling,
        )
        choices = np.searchsorted(self.token_ids, tokens[0, -length:].tolist())
        actions = low + (choices.reshape(chunk, -1) + 0.5) / self.codec["bins"] * (high - low) if len(low) else choices
        return (actions if chunk > 1 else actions[0]).tolist()


def _image(given: Any) -> Image.Image:
    given = given.item() if isinstance(given, np.ndarray) and given.ndim == 0 else given
    if isinstance(given, str | bytes):
        return Image.open(io.BytesIO(base64.b64decode(given) if isinstance(given, str) else given)).convert("RGB")
    pixels = np.asarray(given)
    if pixels.dtype.kind not in "iu" or pixels.ndim != 3 or pixels.shape[2] != 3:
        raise ValueError(
            f"An image is whole numbers of shape (height, width, 3), not {pixels.dtype} of {pixels.shape}."
        )
    return Image.fromarray(pixels.astype(np.uint8))


mlflow.models.set_model(ActionPolicy())
