"""Advances many rows through a model. Its key-value cache holds each distinct prefix once.

A row is one response in progress. The rows of one prompt share a lane of the cache, and a slot of a lane holds one
token's keys and values. The slots form a prefix tree: rows that have written the same tokens share their slots, and a
row that resumes after a review finds its tokens still there.

Shapes: L lanes, Q queries a lane, P slots in use, N nodes, K key-value heads, G query heads to each, D head width.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from nudgeflow.models.attention import additive_mask
from nudgeflow.models.hardware import returning_memory
from nudgeflow.models.network import Network
from nudgeflow.models.prefix_tree import shared_length
from nudgeflow.sampling.base import Request
from nudgeflow.sampling.builtin.graphs import GraphRunner

ROOT = 0  # the slot above every first token; padding writes there, and nothing reads it
OFF_PATH = 2**30  # the depth of a slot that is not on a row's path
WIDE_COLUMNS = 12  # more queries in a lane than a group's responses give


def round_up(count: int) -> int:
    """To a power of two."""
    return 1 << (count - 1).bit_length()


class KeyValueCache:
    def __init__(self, slot_budget: int) -> None:
        self.slot_budget = slot_budget
        self.lanes = self.capacity = 0
        self.layers: dict[int, list[Tensor]] = {}  # keys and values, [lanes, K, capacity, D]
        self.moves = 0  # CUDA graphs hold addresses, and must be dropped when this changes
        self._is_released = False

    def open(self, lanes: int, slots: int) -> None:
        """Make room for new prompts. The old storage is kept if it can serve without outgrowing the budget."""
        is_too_wide = self.lanes * round_up(slots) > max(self.slot_budget, lanes * round_up(slots))
        # After a release the shape is that of a new cache, so that a resumed run computes as an unbroken one.
        if lanes > self.lanes or is_too_wide or (self._is_released and lanes < self.lanes):
            self.lanes, self.capacity, self.layers = lanes, 0, {}
        self._is_released = False

    def release(self, kept_bytes: float) -> None:
        """Storage of up to `kept_bytes` stays where it is."""
        self._is_released = True
        if sum(states.nbytes for pair in self.layers.values() for states in pair) >= kept_bytes:
            self.lanes, self.capacity, self.layers = 0, 0, {}

    def reserve(self, slots: int) -> None:
        if slots > self.capacity:
            extra = round_up(slots) - self.capacity
            for pair in self.layers.values():
                with returning_memory(pair[0].device):
                    pair[:] = [functional.pad(states, (0, 0, 0, extra)) for states in pair]
            self.capacity += extra
            self.moves += 1

    def storage(self, layer: int, key: Tensor, value: Tensor) -> list[Tensor]:
        if layer not in self.layers:
            # Zeros, since a masked NaN would still poison the attention.
            with returning_memory(key.device):
                self.layers[layer] = [
                    new.new_zeros(self.lanes, len(new), self.capacity, new.shape[-1]) for new in (key, value)
                ]
        return self.layers[layer]

    def copy_lanes(self, sources: Sequence[int], targets: Sequence[int], slots: int) -> None:
        for pair in self.layers.values():
            for states in pair:
                states[list(targets), :, :slots] = states[list(sources), :, :slots]


@dataclass
class QueryGrid:
    """Some of a pass's nodes, padded to Q queries in each of some lanes."""

    lanes: slice | Tensor
    nodes: slice | Tensor
    rows_N: Tensor
    columns_N: Tensor
    distance_LQP: Tensor
    masks: dict[int | None, Tensor] = field(default_factory=dict)

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None) -> Tensor:
        lanes, columns, slots = self.distance_LQP.shape
        heads, sharing = keys.shape[1], len(query) // keys.shape[1]
        if window not in self.masks:
            mask_LQGP = additive_mask(self.distance_LQP, window, query.dtype)[:, :, None].expand(-1, -1, sharing, -1)
            self.masks[window] = mask_LQGP.reshape(lanes, 1, -1, slots)
        # All queries that read one head's keys go in one matrix, so the keys are read once.
        grid_LKQGD = query.new_zeros(lanes, heads, columns, sharing, query.shape[-1])
        grid_LKQGD[self.rows_N, :, self.columns_N] = query.transpose(0, 1)[self.nodes].unflatten(1, (heads, sharing))
        output = functional.scaled_dot_product_attention(
            grid_LKQGD.flatten(2, 3),
            keys[:, :, :slots][self.lanes],
            values[:, :, :slots][self.lanes],
            self.masks[window],
            scale=scale,
        )
        return output.unflatten(2, (columns, sharing))[self.rows_N, :, self.columns_N].flatten(1, 2)


class CachedPlan:
    """One forward pass: each node writes its slot, then attends to its ancestors in its lane."""

    def __init__(self, cache: KeyValueCache, lanes_N: Tensor, columns_N: Tensor, slots_N: Tensor, distance_LQP: Tensor):
        self.cache, self.lanes_N, self.slots_N = cache, lanes_N, slots_N
        lanes, columns, _ = distance_LQP.shape
        self.grids = [QueryGrid(slice(lanes), slice(None), lanes_N, columns_N, distance_LQP)]
        # When a few lanes read a prompt while the others decode, one grid would be nearly all padding.
        if distance_LQP.is_cpu and columns >= WIDE_COLUMNS:
            first, later = (each.nonzero()[:, 0] for each in (columns_N == 0, columns_N > 0))
            wide, rows = lanes_N[later].unique(return_inverse=True)
            if 2 * len(wide) <= lanes:
                self.grids = [
                    QueryGrid(slice(lanes), first, lanes_N[first], columns_N[first], distance_LQP[:, :1]),
                    QueryGrid(wide, later, rows, columns_N[later] - 1, distance_LQP[wide, 1:]),
                ]
                self.order = torch.cat([first, later]).argsort()

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        keys, values = self.cache.storage(layer, key, value)
        keys[self.lanes_N, :, self.slots_N] = key.transpose(0, 1)
        values[self.lanes_N, :, self.slots_N] = value.transpose(0, 1)
        outputs = [grid.attend(query, keys, values, scale, window) for grid in self.grids]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)[self.order]


@dataclass(eq=False)
class Lane:
    index: int
    children: dict[tuple[int, int], int] = field(default_factory=dict)  # (parent's slot, token) -> slot

    @property
    def slots(self) -> int:
        return len(self.children) + 1

    def known(self, tokens: Sequence[int]) -> int:
        """How many of the first tokens it holds."""
        slot = ROOT
        for count, token in enumerate(tokens):
            if not (slot := self.children.get((slot, token), ROOT)):
                return count
        return len(tokens)


class Node(NamedTuple):
    token: int
    position: int
    slot: int
    row: int  # any row whose path passes through it


def slots_needed(requests: Sequence[Request]) -> int:
    """The most that these requests, which share a prompt, can add to a lane."""
    return 1 + len(requests[0].prompt) + sum(len(request.prefix) + request.max_tokens for request in requests)


def by_prompt(requests: Sequence[Request]) -> dict[tuple[int, ...], list[Request]]:
    groups: dict[tuple[int, ...], list[Request]] = {}
    for request in requests:
        groups.setdefault(request.prompt, []).append(request)
    return groups


class Decoder:
    depths_RP: np.ndarray  # for each row, the position on its path of each slot of its lane

    def __init__(self, network: Network, slot_budget: int) -> None:
        self.network = network
        self.cache = KeyValueCache(slot_budget)
        self.lanes: dict[tuple[int, ...], Lane] = {}
        on_cuda = network.device.type == "cuda"
        self.graphs = GraphRunner(self._forward) if on_cuda else None
        self.prefill_tokens = 8192 if on_cuda else 1024

    def forget(self, kept_bytes: float = 0) -> None:
        """Also gives the cache's memory back, if it is more than `kept_bytes`."""
        self.lanes = {}
        self.cache.release(kept_bytes)

    def start(self, requests: Sequence[Request]) -> tuple[Tensor, list[int]]:
        """Make each request a row. Returns what `advance` does."""
        self._place_requests(requests)
        return self.advance(range(len(requests)), [request.context for request in requests])

    def read(self, requests: Sequence[Request], counts: Sequence[int]) -> Sequence[Tensor]:
        """The features of so many of each context's last tokens. What an earlier call read before those is kept."""
        self._place_requests(requests)
        features, nodes = self._append(range(len(requests)), [request.context for request in requests], counts)
        return features[self.network.tensor(nodes)].split(list(counts))

    def idle_lanes(self, live: Collection[int]) -> list[tuple[int, ...]]:
        """The prompts of the lanes that none of these rows is in."""
        busy = {self.row_lanes[row] for row in live}
        return [prompt for prompt, lane in self.lanes.items() if lane not in busy]

    def can_admit(self, group: Sequence[Request], live: Collection[int]) -> bool:
        idle, slots = self.idle_lanes(live), round_up(slots_needed(group) + len(self.opening))
        has_lane = group[0].prompt in idle if group[0].prompt in self.lanes else bool(idle)
        return has_lane and self.cache.lanes * max(slots, self.cache.capacity) <= self.cache.slot_budget

    def admit(self, group: Sequence[Request], live: Collection[int]) -> list[int]:
        """Give an idle lane to the requests of one prompt. Returns their rows, which are still empty."""
        prompt, idle = group[0].prompt, self.idle_lanes(live)
        lane = self.lanes[prompt] = self.lanes.pop(prompt if prompt in idle else idle[0])
        lane.children = dict(self.opening)
        if (missing := len(live) + len(group) - len(self.row_lanes)) > 0:
            self.row_lanes += [lane] * missing
            self.row_slots += [ROOT] * missing
            self.row_lengths += [0] * missing
            self.depths_RP = np.pad(self.depths_RP, ((0, missing), (0, 0)))
        rows = [row for row in range(len(self.row_lanes)) if row not in live][: len(group)]
        for row in rows:
            self.row_lanes[row], self.row_slots[row], self.row_lengths[row] = lane, ROOT, 0
        self.depths_RP[rows] = OFF_PATH
        return rows

    def advance(self, rows: Sequence[int], additions: Sequence[Sequence[int]]) -> tuple[Tensor, list[int]]:
        """Append tokens to rows. Returns the next-token logits of the distinct rows, and each row's index there."""
        features, nodes = self._append(rows, additions, [1] * len(rows))
        return self.network.head(features), nodes

    def _append(
        self, rows: Sequence[int], additions: Sequence[Sequence[int]], counts: Sequence[int]
    ) -> tuple[Tensor, list[int]]:
        """The distinct features of so many of each row's last tokens, and the index there of each of those tokens."""
        pending: dict[Lane, dict[int, Node]] = {}
        tips: dict[tuple[Lane, int], int] = {}
        tip_of_token = []
        for row, tokens, count in zip(rows, additions, counts, strict=True):
            lane = self.row_lanes[row]
            slots = self._walk(row, tokens, count, pending.setdefault(lane, {}))
            tip_of_token += [tips.setdefault((lane, slot), len(tips)) for slot in slots]

        queues = {lane: list(nodes.values()) for lane, nodes in pending.items()}  # parents come before children
        width = max(64, self.prefill_tokens // len(queues))
        parts, order = [], []
        for start in range(0, max(map(len, queues.values())), width):
            batch = {lane: nodes[start : start + width] for lane, nodes in queues.items() if len(nodes) > start}
            features, cells = self._run(batch, decoding=max(map(len, additions)) == 1)
            found = [key for key in cells if key in tips]
            parts.append(features[self.network.tensor([cells[key] for key in found])])
            order += [tips[key] for key in found]
        return torch.cat(parts), np.argsort(order)[tip_of_token].tolist()

    def _place_requests(self, requests: Sequence[Request]) -> None:
        groups = by_prompt(requests)
        if not self._can_continue(groups):
            self._open_lanes(groups)
        self._place_rows([self.lanes[request.prompt] for request in requests])

    def _can_continue(self, groups: dict[tuple[int, ...], list[Request]]) -> bool:
        return all(
            prompt in self.lanes
            and round_up(self._slots_after(prompt, requests)) * self.cache.lanes <= self.cache.slot_budget
            for prompt, requests in groups.items()
        )

    def _slots_after(self, prompt: tuple[int, ...], requests: list[Request]) -> int:
        """The most that a lane holds once these requests have continued in it."""
        lane = self.lanes[prompt]
        return lane.slots + sum(len(each.context) - lane.known(each.context) + each.max_tokens for each in requests)

    def _open_lanes(self, groups: dict[tuple[int, ...], list[Request]]) -> None:
        self.cache.open(len(groups), max(map(slots_needed, groups.values())))
        self.lanes = {prompt: Lane(index) for index, prompt in enumerate(groups)}
        first, *others = self.lanes.values()
        self.opening: dict[tuple[int, int], int] = {}  # the slots that every lane begins with
        opening = min(groups)[: shared_length(min(groups), max(groups))]
        if others and len(opening) > 1:  # typically the system prompt
            self._place_rows([first])
            self.advance([0], [opening])
            self.cache.copy_lanes([first.index], [lane.index for lane in others], first.slots)
            self.opening = dict(first.children)
            for lane in others:
                lane.children = dict(first.children)

    def _place_rows(self, lanes: list[Lane]) -> None:
        self.row_lanes, self.row_slots, self.row_lengths = lanes, [ROOT] * len(lanes), [0] * len(lanes)
        self.depths_RP = np.full((len(lanes), self.cache.capacity), OFF_PATH, dtype=np.int32)

    def _walk(self, row: int, tokens: Sequence[int], count: int, pending: dict[int, Node]) -> list[int]:
        """Move a row down its tree, and note the nodes to compute: the new ones, and the last `count`, its result."""
        lane, slot, start = self.row_lanes[row], self.row_slots[row], self.row_lengths[row]
        end, path = start + len(tokens), []
        for position, token in enumerate(tokens, start):
            unused = lane.slots
            slot = lane.children.setdefault((slot, token), unused)
            if slot == unused or position >= end - count:
                pending.setdefault(slot, Node(token, position, slot, row))
            path.append(slot)
        self.cache.reserve(max(lane.slots, 16))
        if missing := self.cache.capacity - self.depths_RP.shape[1]:
            self.depths_RP = np.pad(self.depths_RP, ((0, 0), (0, missing)), constant_values=OFF_PATH)
        self.depths_RP[row, path] = range(start, end)
        self.row_slots[row], self.row_lengths[row] = slot, end
        return path[-count:]

    def _run(self, batch: dict[Lane, list[Node]], decoding: bool) -> tuple[Tensor, dict[tuple[Lane, int], int]]:
        """The nodes' features, and the index there of each (lane, slot)."""
        self._close_gaps(list(batch), 1.2 if decoding and not self.graphs else 2)
        lanes, columns = 1 + max(lane.index for lane in batch), max(map(len, batch.values()))
        slots = 1 + max(node.slot for nodes in batch.values() for node in nodes)
        graphs = self.graphs if decoding else None
        if graphs:  # few shapes, so few graphs
            lanes, columns, slots = min(round_up(lanes), self.cache.lanes), round_up(columns), round_up(slots)
        elif self.graphs:  # CUDA's attention kernels want aligned rows
            slots = -(-slots // 16) * 16
        places = {(lane, node.slot): (lane.index, column) for lane in batch for column, node in enumerate(batch[lane])}
        lane_N, column_N = np.array(list(places.values())).T
        grid_LQ4 = np.zeros((lanes, columns, 4), dtype=np.int64)
        grid_LQ4[lane_N, column_N] = [node for nodes in batch.values() for node in nodes]
        distance_LQP = grid_LQ4[:, :, 1, None].astype(np.int32) - self.depths_RP[grid_LQ4[:, :, 3], :slots]
        cells = (lane_N * columns + column_N).tolist() if graphs else range(len(places))
        if graphs:
            lane_N, column_N = np.divmod(np.arange(lanes * columns), columns)
        nodes_5N = np.vstack([lane_N, column_N, grid_LQ4[lane_N, column_N, :3].T])
        inputs = [torch.from_numpy(array).to(self.network.device) for array in (nodes_5N, distance_LQP)]
        features = graphs(self.cache.moves, *inputs) if graphs else self._forward(*inputs)
        return features, dict(zip(places, cells, strict=True))

    def _forward(self, nodes_5N: Tensor, distance_LQP: Tensor) -> Tensor:
        lanes, columns, tokens, positions, slots = nodes_5N
        return self.network.run_nodes(tokens, positions, CachedPlan(self.cache, lanes, columns, slots, distance_LQP))

    def _close_gaps(self, busy: list[Lane], slack: float) -> None:
        """Attention covers every lane up to the last busy one. At `slack` times the busy ones, swap the idle away."""
        if max(lane.index for lane in busy) + 1 < slack * len(busy):
            return
        late = [lane for lane in busy if lane.index >= len(busy)]
        idle = [lane for lane in self.lanes.values() if lane.index < len(busy) and lane not in busy]
        sources, targets = [lane.index for lane in late + idle], [lane.index for lane in idle + late]
        self.cache.copy_lanes(sources, targets, max(lane.slots for lane in late + idle))
        for lane, index in zip(late + idle, targets, strict=True):
            lane.index = index
