"""An image-text model as an action policy: frames, instructions and actions as ids, and a head over action tokens."""

import base64
import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from nudgeflow.config.actions import CODEC_FILE, ActionModel
from nudgeflow.config.model import ModelSettings
from nudgeflow.errors import InputError
from nudgeflow.models.chat import Chat, Tokens
from nudgeflow.models.frame import Frame, from_file_bytes
from nudgeflow.models.loading import load_processor, stored_codec, under_adapters
from nudgeflow.models.network import Network
from nudgeflow.models.sample import Sample
from nudgeflow.models.templates import any_of, break_up
from nudgeflow.problem import Problem
from nudgeflow.system.files import write_json

INSTRUCTION = "{instruction}"


class ActionChat(Chat):
    """The last ordinary tokens of the vocabulary stand for the codec's choices. An action has a fixed length."""

    thinks = False

    def __init__(self, model: ActionModel) -> None:
        self.name, self.source, self.codec = model.name, under_adapters(model), model.codec
        if (stored := stored_codec(model)) not in (None, self.codec):
            raise InputError(
                f"{model.name} acts in {stored and stored.describe()}, but this run in {self.codec.describe()}. Import "
                f"the demonstrations with --codec and its {CODEC_FILE}, and match environment.bins and chunk."
            )
        self.processor = load_processor(model)
        self.tokenizer, self.context_length = self.processor.tokenizer, None
        self.end_of_turn, self.stop_ids = self.tokenizer.eos_token_id, frozenset()
        added = self.tokenizer.added_tokens_decoder
        self.control = any_of(token.content for token in added.values())
        ordinary = [token for token in range(self.tokenizer.vocab_size) if token not in added]
        if len(ordinary) < 2 * self.codec.choices:
            raise InputError(
                f"{model.name} has too few tokens for {self.codec.choices} actions. Lower environment.bins."
            )
        self.action_ids = ordinary[-self.codec.choices :]
        self.choice_of = {token: choice for choice, token in enumerate(self.action_ids)}
        turn = [{"role": "user", "content": [{"type": "text", "text": INSTRUCTION}, {"type": "image"}]}]
        if not self.processor.chat_template:
            raise InputError(f"The processor of {model.name} has no chat template. Save one with it.")
        self.prompt = self.processor.apply_chat_template(turn, add_generation_prompt=True)
        self._prompt_of, self._scaling_of = cache(self._encode_prompt), cache(self._find_scaling)

    def observe(self, instruction: str, pixels: np.ndarray) -> tuple[Tokens, Frame]:
        tokens, marks = self._prompt_of(instruction, pixels.shape)
        return tokens, Frame(pixels, instruction, marks)

    def actions(self, tokens: Sequence[int]) -> list[Any]:
        """The chunk that these tokens stand for."""
        return self.codec.decode([self.choice_of[token] for token in tokens])

    def demonstration(self, problem: Problem) -> Sample:
        """The sample for one step of a recorded episode, as `prepare` wrote it."""
        prompt, frame = self.observe(problem.text, from_file_bytes(base64.b64decode(problem.columns["image"])))
        action = [self.action_ids[choice] for choice in self.codec.encode(json.loads(problem.solution or ""))]
        return Sample((*prompt, *action), range(len(prompt), len(prompt) + len(action)), frame=frame)

    def inputs(self, sequences: Sequence[Sequence[int]], frames: Sequence[Frame]) -> dict[str, Tensor]:
        """The arguments of the model's forward pass, padded on the right."""
        longest = max(map(len, sequences))

        def padded(rows: Sequence[Sequence[int]], value: int = 0) -> Tensor:
            return torch.from_numpy(np.array([[*row, *[value] * (longest - len(row))] for row in rows], dtype=np.int64))

        marks = {name: padded([frame.marks[name] for frame in frames]) for name in frames[0].marks}
        tokens = {"input_ids": padded(sequences, self.action_ids[0])}
        return tokens | marks | self._image_inputs([frame.pixels for frame in frames])

    def text(self, tokens: Sequence[int]) -> str:
        actions = self.actions(tokens)
        return " ".join(str(each) if self.codec.discrete else str([round(x, 3) for x in each]) for each in actions)

    def room(self, used: int, wanted: int) -> int:
        return self.codec.length

    def save(self, folder: Path) -> None:
        self.processor.save_pretrained(folder)
        write_json(
            folder / CODEC_FILE, {"codec": self.codec.model_dump(), "token_ids": self.action_ids, "prompt": self.prompt}
        )

    def _process(self, instruction: str, images: Sequence[np.ndarray]) -> dict[str, Tensor]:
        text = self.prompt.replace(INSTRUCTION, break_up(instruction, self.control))
        options = {"return_tensors": "pt", "padding": True, "add_special_tokens": False}
        return dict(
            self.processor(text=[text] * len(images), images=[[Image.fromarray(each)] for each in images], **options)
        )

    def _encode_prompt(self, instruction: str, shape: tuple[int, ...]) -> tuple[Tokens, dict[str, list[int]]]:
        made = self._process(instruction, [np.zeros(shape, np.uint8)])
        by_token = {name: each[0].tolist() for name, each in made.items() if each.shape == made["input_ids"].shape}
        by_token.pop("attention_mask", None)
        return tuple(by_token.pop("input_ids")), by_token

    def _image_inputs(self, images: Sequence[np.ndarray]) -> dict[str, Tensor]:
        if len({each.shape for each in images}) == 1 and (scaling := self._scaling_of(images[0].shape)):
            return {"pixel_values": _channels_first(images) * scaling[0] + scaling[1]}
        return self._processed(images)

    def _processed(self, images: Sequence[np.ndarray]) -> dict[str, Tensor]:
        made = self._process("", images)
        return {name: each for name, each in made.items() if each.shape != made["input_ids"].shape}

    def _find_scaling(self, shape: tuple[int, ...]) -> tuple[Tensor, Tensor] | None:
        """Where a processor only scales images of this size, doing that at once is far quicker for a small model."""
        noise = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
        made = self._processed([np.zeros_like(noise), np.full_like(noise, 255), noise])
        if list(made) != ["pixel_values"] or made["pixel_values"].shape != (3, 3, *shape[:2]):
            return None
        black, white, expected = made["pixel_values"]
        scale = (white - black) / 255
        return (
            (scale, black) if torch.allclose(_channels_first([noise])[0] * scale + black, expected, atol=1e-5) else None
        )


class VisionNetwork(Network):
    """Each sample has a frame, and the head covers the action tokens alone.

    It builds no prefix tree, since different images have the same placeholder ids.
    """

    def __init__(self, model: Any, chat: ActionChat) -> None:
        self._action_ids: Tensor | None = None  # the probe compares whole distributions
        super().__init__(model)
        if self.separate_head and self._find_trunk(model) is not model.base_model:  # that trunk takes no image
            self.separate_head, self.feature_size = False, self.config.vocab_size
        self.chat, self._action_ids = chat, self.tensor(chat.action_ids)

    def narrow_head(self, features: Tensor) -> Tensor:
        logits = super().narrow_head(features)
        return logits if self._action_ids is None else logits.index_select(-1, self._action_ids)

    def columns(self, tokens: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.chat.action_ids, tokens)

    def features(self, samples: Sequence[Sample]) -> tuple[Tensor, np.ndarray]:
        frames: list[Any] = [sample.frame for sample in samples]
        features_BTH, _ = self.read([sample.tokens[:-1] for sample in samples], frames)
        nodes = [row * features_BTH.shape[1] + at - 1 for row, sample in enumerate(samples) for at in sample.trained]
        return features_BTH.flatten(0, 1), np.array(nodes)

    def read(
        self, sequences: Sequence[Sequence[int]], frames: Sequence[Frame], keep: bool = False
    ) -> tuple[Tensor, Any]:
        """The features of each position and, with `keep`, the cache from which `read_on` continues."""
        inputs = {
            name: each.to(self.device, self.model.dtype if each.is_floating_point() else each.dtype)
            for name, each in self.chat.inputs(sequences, frames).items()
        }
        return self._run_model(**inputs, use_cache=keep)

    def read_on(self, tokens_B: Tensor, cache: Any) -> tuple[Tensor, Any]:
        return self._run_model(input_ids=tokens_B[:, None], past_key_values=cache, use_cache=True)

    def _run_model(self, **inputs: Any) -> tuple[Tensor, Any]:
        output = (self.model.base_model if self.separate_head else self.model)(**inputs)
        return output[0], output.past_key_values

    def _choose_attention(self, expected: Tensor) -> bool:
        return False


def chat_for(model: ModelSettings, as_served: bool = False) -> Chat:
    return ActionChat(model) if isinstance(model, ActionModel) else Chat(model, as_served=as_served)


def network_for(settings: ModelSettings, model: Any) -> Network:
    return VisionNetwork(model, ActionChat(settings)) if isinstance(settings, ActionModel) else Network(model)


def _channels_first(images: Sequence[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2).float()
