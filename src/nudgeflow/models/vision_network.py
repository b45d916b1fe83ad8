"""An image-text model as an action policy: each sample has a frame, and the head covers the action tokens alone."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from nudgeflow.config.action_codec import ActionModel
from nudgeflow.config.model import ModelSettings
from nudgeflow.models.action_chat import ActionChat
from nudgeflow.models.frame import Frame
from nudgeflow.models.network import Network
from nudgeflow.models.sample import Sample


class VisionNetwork(Network):
    """It builds no prefix tree, since different images have the same placeholder ids."""

    def __init__(self, model: Any, chat: ActionChat) -> None:
        self._action_ids: Tensor | None = None  # the probe compares whole distributions
        super().__init__(model)
        if self.separate_head and self._find_trunk(model) is not model.base_model:  # that trunk takes no image
            self.separate_head, self.feature_size = False, self.config.vocab_size
        self.chat, self._action_ids = chat, self.tensor(chat.action_ids)

    def head(self, features: Tensor) -> Tensor:
        logits = super().head(features)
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


def network_for(settings: ModelSettings, model: Any) -> Network:
    return VisionNetwork(model, ActionChat(settings)) if isinstance(settings, ActionModel) else Network(model)
