"""The built-in sampler's key-value cache: one lane for each prompt, shared by all of its responses.

Shapes: L lanes, Q queries a lane, P slots in use, N nodes, K key-value heads, G query heads to each, D head width.
"""

from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional

from nudgeflow.models.attention import additive_mask


def round_up(count: int) -> int:
    """To a power of two."""
    return 1 << (count - 1).bit_length()


class KeyValueCache:
    def __init__(self, slot_budget: int) -> None:
        self.slot_budget = slot_budget
        self.lanes = self.capacity = 0
        self.layers: dict[int, list[Tensor]] = {}  # keys and values, [lanes, K, capacity, D]
        self.moves = 0  # CUDA graphs hold addresses, and must be dropped when this changes

    def open(self, lanes: int, slots: int) -> None:
        """Make room for new prompts. The old storage is kept if it can serve without outgrowing the budget."""
        if lanes > self.lanes or self.lanes * round_up(slots) > max(self.slot_budget, lanes * round_up(slots)):
            self.lanes, self.capacity, self.layers = lanes, 0, {}

    def free(self) -> None:
        self.lanes, self.capacity, self.layers = 0, 0, {}

    def reserve(self, slots: int) -> None:
        if slots > self.capacity:
            extra = round_up(slots) - self.capacity
            for pair in self.layers.values():
                pair[:] = [functional.pad(states, (0, 0, 0, extra)) for states in pair]
            self.capacity += extra
            self.moves += 1

    def storage(self, layer: int, key: Tensor, value: Tensor) -> list[Tensor]:
        if layer not in self.layers:
            # Zeros, since a masked NaN would still poison the attention.
            self.layers[layer] = [
                new.new_zeros(self.lanes, len(new), self.capacity, new.shape[-1]) for new in (key, value)
            ]
        return self.layers[layer]

    def copy_lanes(self, sources: Sequence[int], targets: Sequence[int], slots: int) -> None:
        for pair in self.layers.values():
            for states in pair:
                states[list(targets), :, :slots] = states[list(sources), :, :slots]


class CachedPlan:
    """One forward pass: each node writes its slot, then attends to its ancestors in its lane."""

    def __init__(self, cache: KeyValueCache, lanes_N: Tensor, columns_N: Tensor, slots_N: Tensor, distance_LQP: Tensor):
        self.cache, self.distance_LQP = cache, distance_LQP
        self.lanes_N, self.columns_N, self.slots_N = lanes_N, columns_N, slots_N
        self.masks: dict[int | None, Tensor] = {}

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        lanes, columns, slots = self.distance_LQP.shape
        heads, sharing = len(key), len(query) // len(key)
        keys, values = self.cache.storage(layer, key, value)
        keys[self.lanes_N, :, self.slots_N] = key.transpose(0, 1)
        values[self.lanes_N, :, self.slots_N] = value.transpose(0, 1)
        if window not in self.masks:
            mask_LQGP = additive_mask(self.distance_LQP, window, query.dtype)[:, :, None].expand(-1, -1, sharing, -1)
            self.masks[window] = mask_LQGP.reshape(lanes, 1, -1, slots)
        # All queries that read one head's keys go in one matrix, so the keys are read once.
        grid_LKQGD = query.new_zeros(lanes, heads, columns, sharing, query.shape[-1])
        grid_LKQGD[self.lanes_N, :, self.columns_N] = query.transpose(0, 1).unflatten(1, (heads, sharing))
        output = functional.scaled_dot_product_attention(
            grid_LKQGD.flatten(2, 3),
            keys[:lanes, :, :slots],
            values[:lanes, :, :slots],
            self.masks[window],
            scale=scale,
        )
        return output.unflatten(2, (columns, sharing))[self.lanes_N, :, self.columns_N].flatten(1, 2)
