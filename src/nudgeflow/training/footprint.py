"""Estimates the memory and disk that training and sampling take, from a model's config. Sizes are in bytes.

benchmarks/scale compares the estimates for a CPU with measured peaks. Those for a GPU are the same arithmetic.
"""

from dataclasses import dataclass, replace
from functools import cache

import torch

from nudgeflow.config.model import ComputeSettings, ModelSettings
from nudgeflow.models.layers import blocks_of, language_modules, slots_of
from nudgeflow.models.loading import cache_bytes_per_token, skeleton, stored_dtype
from nudgeflow.training.lora import count_parameters

GB = 1e9
PROCESS = 0.6 * GB  # Python, torch and transformers
CUDA_PROCESS, CUDA_CONTEXT = 4 * GB, 1.5 * GB  # of a process that uses a GPU: on the host, and on the card
ALLOCATOR_SLACK = 1.1  # on the memory that is allocated and freed at each step


@dataclass(frozen=True)
class Machine:
    host: float
    gpu: float | None  # of one card; None where the model runs on the CPU
    bfloat16: bool
    has_vllm: bool

    @property
    def device(self) -> float:
        return self.gpu or self.host

    @property
    def width(self) -> int:
        """The bytes of one number in the arithmetic."""
        return 2 if self.bfloat16 else 4


@dataclass(frozen=True)
class Need:
    device: float = 0  # on each rank's device
    host: float = 0  # besides that, for each rank
    disk: float = 0
    least: float = 0  # the part of `device` that no batch size changes
    engine_fits: bool = True  # in its share of the device


@dataclass(frozen=True)
class Shape:
    parameters: int
    trained: int
    stored_width: int  # the bytes of a frozen weight under adapters; 0 without adapters
    block: int  # the parameters of the largest block
    outside_blocks: int
    layers: int
    hidden: int
    intermediate: int  # of the feed-forward layers that one token passes through
    cached: int  # the keys and values of one token, in numbers
    vocabulary: int

    @property
    def has_adapters(self) -> bool:
        return self.stored_width > 0

    def layer_bytes_per_token(self, machine: Machine) -> float:
        """What one layer keeps for the backward pass. Normalisation runs in float32 in either precision."""
        attention = 3 * self.hidden + 5 * self.cached / self.layers
        return 24 * self.hidden + machine.width * (attention + 4 * self.intermediate)


def shape_of(model: ModelSettings) -> Shape:
    return _shape_of(model.model_dump_json())


@cache
def _shape_of(settings: str) -> Shape:
    model = ModelSettings.model_validate_json(settings)
    network = skeleton(model)
    config, blocks = network.config.get_text_config(), [each.parameters() for each in blocks_of(network)]
    sizes = [sum(each.numel() for each in block) for block in blocks]
    language = sum(each.numel() for each in set(slots_of(language_modules(network)).values()))
    layer = config.per_layer_config[0] if getattr(config, "is_heterogeneous", False) else config
    intermediate = getattr(layer, "moe_intermediate_size", None) or getattr(layer, "intermediate_size", None)
    intermediate = max(intermediate) if isinstance(intermediate, list) else intermediate or 4 * config.hidden_size
    return Shape(
        parameters=network.num_parameters(),
        trained=count_parameters(network, model.lora) if model.lora else language,
        stored_width=stored_dtype(model).itemsize if model.lora else 0,
        block=max(sizes, default=0),
        outside_blocks=network.num_parameters() - sum(sizes),
        layers=config.num_hidden_layers,
        hidden=config.hidden_size,
        intermediate=intermediate * (getattr(config, "num_experts_per_tok", None) or 1),
        cached=cache_bytes_per_token(config, torch.uint8),
        vocabulary=config.vocab_size,
    )


@dataclass(frozen=True)
class Work:
    """One training stage, at the longest sequences that its settings allow."""

    longest: int
    tokens_per_update: int
    trained_share: float = 1.0  # of those tokens
    sampled_tokens: int = 0  # in the sampler's cache at once
    frozen: tuple[Shape, ...] = ()  # the reference and the teacher
    judge: Shape | None = None
    keeps_best: bool = False
    overlaps: bool = False  # sampling goes on during training
    first: bool = True  # it starts from the base model's files, and not from a stage's float32 ones


def training_need(shape: Shape, work: Work, compute: ComputeSettings, machine: Machine) -> Need:
    ranks, width = compute.ranks, machine.width
    base_width = (shape.stored_width if work.first and machine.bfloat16 else 4) * shape.has_adapters
    saved = (12 + 4 * work.keeps_best) * shape.trained  # weights and Adam's two moments
    frozen = sum(
        width * (each.outside_blocks + (each.parameters - each.outside_blocks) / ranks) for each in work.frozen
    )
    resident = (saved + base_width * shape.parameters) / ranks + frozen
    gradients = 4 * shape.trained / ranks

    budget = compute.budget_on("cuda" if machine.gpu else "cpu")
    tokens = max(work.longest, min(budget, work.tokens_per_update / ranks))
    layer = tokens * shape.layer_bytes_per_token(machine)
    kept = (
        2 * layer + 4 * tokens * shape.hidden * shape.layers
        if compute.activation_checkpointing
        else layer * shape.layers
    )
    logits = min(2**28 if machine.gpu else 2**25, tokens * work.trained_share * shape.vocabulary)
    if ranks > 1:  # gathered: the embeddings and the head, two blocks, and their gradients
        copies = (width + (width + 4) * (not shape.has_adapters)) * (shape.outside_blocks + 2 * shape.block)
    elif machine.bfloat16 and base_width != 2:  # autocast's copies of the weights
        copies = 2 * (shape.outside_blocks + shape.block if compute.activation_checkpointing else shape.parameters)
    else:
        copies = 4 * shape.outside_blocks * (not shape.has_adapters)  # a gradient, before it is added to the last
    transient = ALLOCATOR_SLACK * (kept + copies + 4 * logits * (3 + 2 * len(work.frozen)))

    engines = [(shape, compute)] if work.sampled_tokens else []
    if work.judge:
        engines.append((work.judge, compute.without_server()))
    awake = [sampling_need(each, work.longest, work.sampled_tokens / ranks, own, machine) for each, own in engines]
    sampling = sum(each.device for each in awake)
    idle = sampling if work.overlaps else sum(each.least for each in awake)
    loading = 4 * shape.parameters * (ranks == 1 and machine.gpu is not None)
    return Need(
        device=resident + max(gradients + transient + idle, sampling) + CUDA_CONTEXT * bool(machine.gpu),
        host=(CUDA_PROCESS if machine.gpu else PROCESS) + loading + sum(each.host for each in awake),
        disk=4 * shape.parameters + 3 * saved,  # the output, two checkpoints, and one being written
        least=resident + gradients,
        engine_fits=all(each.engine_fits for each in awake),
    )


def sampling_need(shape: Shape, longest: int, tokens: float, compute: ComputeSettings, machine: Machine) -> Need:
    """`least` is what the engine keeps on the device while it is idle."""
    engine, weights, per_token = compute.engine, machine.width * shape.parameters, machine.width * shape.cached
    share = engine.memory_share * machine.device
    if engine.url:
        return Need()
    if engine.kind == "builtin" or (engine.kind == "auto" and not (machine.gpu and machine.has_vllm)):
        # On a CPU the weights are packed anew at each step, and the allocator keeps the room of the old ones.
        packed = 0 if machine.gpu else weights + machine.width * shape.hidden * shape.vocabulary
        cache = max(longest * per_token, min(share, 2 * tokens * per_token))  # it grows by doubling
        return Need(weights + packed + cache, least=weights + packed)
    smallest = (weights + longest * per_token) / engine.tensor_parallel + 2 * GB * bool(machine.gpu)
    need = Need(max(share, smallest), CUDA_PROCESS + weights / engine.tensor_parallel, engine_fits=smallest <= share)
    return replace(need, least=CUDA_CONTEXT) if machine.gpu else replace(need, host=2 * PROCESS, least=need.device)
