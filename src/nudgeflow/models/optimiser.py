"""AdamW with clipping and a learning-rate schedule, whose whole state a checkpoint can save."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers import get_scheduler

from nudgeflow.config.training import OptimiserSettings, Phase
from nudgeflow.errors import FatalError

BETAS, EPSILON = (0.9, 0.999), 1e-8
VALUE_HEAD = "value_head."  # an action policy's, which has a learning rate of its own


def unsharded(tensor: Tensor) -> Tensor:
    """A tensor that FSDP may have sharded, gathered from all ranks."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def adam_state(optimiser: torch.optim.Optimizer, parameters: dict[str, nn.Parameter]) -> dict[str, Tensor]:
    """The parameters and their moments, by name. The moments are made now, so that a checkpoint can fill them."""
    tensors: dict[str, Tensor] = {}
    for name, parameter in parameters.items():
        if not (state := optimiser.state[parameter]):
            state["step"] = torch.zeros((), device=parameter.device)
            state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(parameter), torch.zeros_like(parameter)
        tensors |= {name: parameter.detach()} | {f"{name}:{key}": tensor for key, tensor in state.items()}
    return tensors


class ScheduledAdamW:
    """Turns the gradient that the parameters hold into one step of a run of `steps`."""

    def __init__(self, parameters: dict[str, nn.Parameter], settings: OptimiserSettings, steps: int) -> None:
        self.parameters, self.settings, self.steps = parameters, settings, steps
        own_rate = [each for name, each in parameters.items() if name.startswith(VALUE_HEAD)]
        groups: list[Any] = [{"params": [each for name, each in parameters.items() if not name.startswith(VALUE_HEAD)]}]
        if own_rate and isinstance(settings, Phase):
            groups.append({"params": own_rate, "scale": settings.critic.learning_rate / settings.learning_rate})
        self.optimiser = torch.optim.AdamW(
            groups, betas=BETAS, eps=EPSILON, weight_decay=settings.weight_decay, fused=True
        )
        name = "linear" if settings.decay == "linear" else "constant_with_warmup"
        # Counted from 1, so that the first step's rate is not zero.
        self._schedule, *_ = get_scheduler(name, self.optimiser, settings.warmup_steps + 1, steps + 1).lr_lambdas

    def learning_rate(self, step: int) -> float:
        return float(self.settings.learning_rate * self._schedule(step + 1))

    def apply_gradient(self, step: int, loss: float, measure: bool = False) -> dict[str, float]:
        gradients = [parameter.grad for parameter in self.parameters.values() if parameter.grad is not None]
        norm = unsharded(torch.nn.utils.get_total_norm(gradients)).item()
        if not math.isfinite(loss + norm):
            raise FatalError(
                f"At step {step + 1} the loss is {loss} and the gradient's norm {norm}. "
                "Lower the learning rate, or check a loss of your own."
            )
        if norm > self.settings.max_grad_norm:
            torch._foreach_mul_(gradients, self.settings.max_grad_norm / norm)
        rate = self.learning_rate(step)
        for group in self.optimiser.param_groups:
            group["lr"] = rate * group.get("scale", 1)
        self.optimiser.step()
        measured = {"update_norm": rate * self._direction_norm()} if measure else {}
        self.optimiser.zero_grad()
        return measured | {"grad_norm": norm, "learning_rate": rate}

    def tensors(self) -> dict[str, Tensor]:
        return adam_state(self.optimiser, self.parameters)

    def _direction_norm(self) -> float:
        norms = []
        for parameter in self.parameters.values():
            if parameter.grad is not None:
                state = self.optimiser.state[parameter]
                first, second = (1 - beta ** state["step"].item() for beta in BETAS)
                direction = state["exp_avg"] / (state["exp_avg_sq"] / second).sqrt_().add_(EPSILON)
                norms.append(unsharded(direction.norm()) / first)
        return torch.stack(norms).norm().item()
