"""Any causal LM of transformers, as a trunk that gives features and a head that gives logits."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface, AttentionMaskInterface

from nudgeflow.models.attention import IMPLEMENTATION, AttentionPlan, BlockedPlan, FlexPlan
from nudgeflow.models.layers import decoder_of, in_float32
from nudgeflow.models.prefix_tree import build_tree
from nudgeflow.models.sample import Sample

log = logging.getLogger(__name__)

MaskRule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # (batch, head, query, key) -> visible

WINDOW_PROBE = "nudgeflow_windows"  # an attention implementation that only records each layer's sliding window
FAR = 2**20  # a position beyond any window
_PROBE = [[3, 4, 5, 6, 7, 8, 9, 10], [3, 4, 11, 12, 13, 14, 15, 16], [17, 18, 19, 20, 21, 22, 23, 24]]
# Settings under which attention changes only at lengths that no probe reaches: scaling by index, and sparse keys.
_BEYOND_THE_PROBE = ("attn_temperature_tuning", "index_topk", "keep_window_size")


class Network(nn.Module):
    """Runs a model with two shortcuts: the head only where logits are needed, and sequences as a prefix tree.

    Each shortcut is used only if it reproduces the model's own logits on a small probe.
    """

    _find_trunk: Callable[[Any], Any]  # a function, so that the trunk is not registered as a second submodule

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model.eval()  # dropout would make sampler and trainer disagree
        self.config = model.config.get_text_config()
        self.device: torch.device = model.device
        self.length_threshold = length_threshold(self.config)
        self._own_attention = self.config._attn_implementation
        # In bfloat16, rounding alone can move a real model's logits by a third, which would hide any fault.
        with torch.no_grad(), in_float32(model):
            probe = torch.tensor(_PROBE, device=self.device)
            expected = model(input_ids=probe, use_cache=False).logits.flatten(0, 1).float()
            self.separate_head = self._head_separates(probe, expected)
            self.takes_trees = self._choose_attention(expected)
        self.feature_size = self._probed_width if self.separate_head else self.config.vocab_size
        reset_dynamic_rope(model)

    def trunk(self, tokens_BT: Tensor, **options: Any) -> Tensor:
        if self.separate_head:
            return self._find_trunk(self.model)(input_ids=tokens_BT, use_cache=False, **options)[0]
        return self.model(input_ids=tokens_BT, use_cache=False, **options).logits

    def head(self, features: Tensor) -> Tensor:
        return self.narrow_head(features).float()

    def narrow_head(self, features: Tensor) -> Tensor:
        """The same logits, left in the precision of the arithmetic where that holds them exactly."""
        if not self.separate_head:
            return features
        logits = self.model.get_output_embeddings()(features)
        scale = (getattr(self.config, "logit_scale", None) or 1) / (getattr(self.config, "logits_scaling", None) or 1)
        if scale != 1:
            logits = logits.float() * scale
        cap = getattr(self.config, "final_logit_softcapping", None)
        return cap * torch.tanh(logits.float() / cap) if cap else logits

    def columns(self, tokens: np.ndarray) -> np.ndarray:
        """Where these tokens are in the head's output."""
        return tokens

    def run_nodes(self, tokens_N: Tensor, positions_N: Tensor, plan: AttentionPlan) -> Tensor:
        return self.trunk(tokens_N[None], position_ids=positions_N[None], plan=plan)[0]

    def features(self, samples: Sequence[Sample]) -> tuple[Tensor, np.ndarray]:
        """The features of all nodes, and for each trained token in turn the node that predicts it."""
        short = [index for index, sample in enumerate(samples) if len(sample.tokens) <= self.length_threshold]
        passes = [{index: samples[index].tokens[:-1] for index in short}] if short else []
        # A long sequence goes alone, and whole: its length sets the rotation of all its positions.
        passes += [
            {index: sample.tokens} for index, sample in enumerate(samples) if len(sample.tokens) > self.length_threshold
        ]
        parts: list[Tensor] = []
        nodes = {}
        for inputs in passes:
            features, paths = self._run(list(inputs.values()))
            for index, path in zip(inputs, paths, strict=True):
                nodes[index] = sum(map(len, parts)) + path[np.asarray(samples[index].trained, dtype=np.int64) - 1]
            parts.append(features)
        in_order = np.concatenate([nodes[index] for index in range(len(samples))])
        return parts[0] if len(parts) == 1 else torch.cat(parts), in_order

    @contextmanager
    def plain(self) -> Iterator[Any]:
        """The model with its own attention, as if it had just been loaded."""
        ours, self.config._attn_implementation = self.config._attn_implementation, self._own_attention
        try:
            yield self.model
        finally:
            self.config._attn_implementation = ours
            reset_dynamic_rope(self.model)

    def _run(self, inputs: list[Sequence[int]]) -> tuple[Tensor, list[np.ndarray]]:
        """The features of all nodes, and each sequence's nodes."""
        if self.takes_trees:
            tree = build_tree(inputs)
            plan = (FlexPlan if self.device.type == "cuda" else BlockedPlan)(tree, self.device)
            features = self.run_nodes(self.tensor(tree.tokens_N), self.tensor(tree.positions_N), plan)
            paths = tree.paths
        else:
            # Padding on the right needs no mask: no token of a causal model sees it.
            padded = pad_sequence([self.tensor(tokens) for tokens in inputs], batch_first=True)
            features = self.trunk(padded).flatten(0, 1)
            paths = [row * padded.shape[1] + np.arange(len(tokens)) for row, tokens in enumerate(inputs)]
        if math.isfinite(self.length_threshold):
            reset_dynamic_rope(self.model)
        return features, paths

    def tensor(self, indices: Sequence[int] | np.ndarray) -> Tensor:
        return torch.as_tensor(indices, dtype=torch.int64, device=self.device)

    @torch.no_grad()
    def still_runs(self) -> bool:
        """Whether the model works after some of its layers were replaced."""
        try:
            self.head(self._probe_tree())
        except AttributeError:
            return False
        return True

    def _head_separates(self, probe: Tensor, expected: Tensor) -> bool:
        self.separate_head = self.model.get_output_embeddings() is not None
        # Where `base_model` is the whole model, as in Llama 4, the decoder is the trunk.
        for find in (attrgetter("base_model"), decoder_of) if self.separate_head else ():
            self._find_trunk = find
            with suppress(RuntimeError):  # layers of its own lie between trunk and head, and change the width
                if self.model.get_output_embeddings() not in self._find_trunk(self.model).modules():
                    features = self.trunk(probe).flatten(0, 1)
                    self._probed_width = features.shape[-1]
                    if self._matches(features, expected):
                        return True
        return False

    def _choose_attention(self, expected: Tensor) -> bool:
        if obstacle := self._tree_obstacle(expected):
            log.warning("%s runs on padded batches, which is slower: %s.", type(self.model).__name__, obstacle)
        return obstacle is None

    def _tree_obstacle(self, expected: Tensor) -> str | None:
        """Why the model cannot take a prefix tree. If it can, it is left with our attention."""
        if set(getattr(self.config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
            return "not all of its layers are plain attention"
        if getattr(self.config, "num_kv_shared_layers", 0) or not self.model.is_backend_compatible():
            return "its attention cannot be replaced"
        if found := [name for name in _BEYOND_THE_PROBE if getattr(self.config, name, None)]:
            return f"its attention depends on the sequence's length ({found[0]})"
        try:
            self.config._attn_implementation = WINDOW_PROBE
            self.trunk(self.tensor(_PROBE[0])[None])
            self.config._attn_implementation = IMPLEMENTATION
            if self._matches(self._probe_tree(), expected):
                return None
            obstacle = "packed sequences change its output"
        except Exception as error:  # whatever an unknown architecture raises, padding still works
            obstacle = f"it cannot take a packed batch ({error})"
        self.config._attn_implementation = self._own_attention
        return obstacle

    def _probe_tree(self) -> Tensor:
        tree = build_tree(_PROBE)
        plan = BlockedPlan(tree, self.device)
        features = self.run_nodes(self.tensor(tree.tokens_N), self.tensor(tree.positions_N), plan)
        return features[self.tensor(np.concatenate(tree.paths))]

    def _matches(self, features: Tensor, expected: Tensor) -> bool:
        logits = self.head(features)
        return logits.shape == expected.shape and bool((logits - expected).norm() <= 1e-3 * expected.norm())


def tempered(logits: Tensor, temperature: float) -> Tensor:
    """Log-probabilities; for greedy decoding, those at temperature 1."""
    return torch.log_softmax(logits if temperature in (0, 1) else logits / temperature, dim=-1)


def length_threshold(config: Any) -> float:
    """The most tokens that a sequence may have and still share a forward pass with others of another length."""
    rope = getattr(config, "rope_parameters", None) or {}
    thresholds = [math.inf]
    for parameters in [each for each in rope.values() if isinstance(each, dict)] or [rope]:  # by layer type, or one
        kind = parameters.get("rope_type", "")
        if kind == "longrope" or "long_mscale" in parameters:
            thresholds.append(parameters["original_max_position_embeddings"])
        elif "dynamic" in kind:
            thresholds.append(config.max_position_embeddings)
    if getattr(config, "attn_temperature_tuning", False):  # Llama 4 scales by an index that counts padding
        thresholds.append(config.floor_scale - 1)
    return min(thresholds)


def reset_dynamic_rope(model: nn.Module) -> None:
    """Dynamic RoPE keeps the frequencies of the longest sequence so far, which would reach the next one."""
    rotary: Any
    for rotary in (module for module in model.modules() if hasattr(module, "original_max_seq_len")):
        for name, length in list(vars(rotary).items()):
            if name.endswith("max_seq_len_cached") and length > rotary.original_max_seq_len:
                layer_type = name.removesuffix("max_seq_len_cached")
                setattr(rotary, f"{layer_type}inv_freq", getattr(rotary, f"{layer_type}original_inv_freq"))
                setattr(rotary, name, rotary.original_max_seq_len)


def _rule_as_mask(*, mask_function: MaskRule, **_: Any) -> MaskRule:
    return mask_function


def _note_window(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: MaskRule | None, **_: Any
) -> tuple[Tensor, None]:
    """Reads a layer's sliding window from its mask, which is what transformers applies.

    The `sliding_window` argument cannot be trusted: some models leave it out, and some pass one that they do not use.
    """
    module.masked_window = None if attention_mask is None else _window(attention_mask, query.device)
    return value.new_zeros(len(query), query.shape[2], query.shape[1], value.shape[3]), None


@lru_cache(maxsize=4)  # layers share their rules
def _window(rule: MaskRule, device: torch.device) -> int | None:
    keys, zero = torch.arange(FAR + 2, device=device), torch.tensor(0, device=device)
    queries = keys[-2:, None]
    visible, distance = rule(zero, zero, queries, keys), queries - keys
    if visible.equal(distance >= 0):
        return None
    window = int(visible[0].sum())
    if not visible.equal((distance >= 0) & (distance < window)):
        raise NotImplementedError("its attention mask is neither causal nor a sliding window")
    return window


AttentionMaskInterface.register(WINDOW_PROBE, _rule_as_mask)
AttentionInterface.register(WINDOW_PROBE, _note_window)
