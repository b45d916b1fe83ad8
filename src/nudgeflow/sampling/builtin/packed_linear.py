"""Linear layers whose weights are laid out for the CPU's matrix kernels once, instead of at every call.

Decoding multiplies a few rows by each weight, where that layout change is about half of a CPU's work.
"""

import torch
from torch import Tensor, nn

_TYPICAL_ROWS = 32


class PackedLinear(nn.Module):
    """Through oneDNN."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.bias, self.dtype = linear.bias, linear.weight.dtype
        self.pack(linear.weight)

    def pack(self, weight: Tensor) -> None:
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach().to(self.dtype), _TYPICAL_ROWS)

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(inputs, self.packed, self.bias, "none", [], "")


class MklLinear(PackedLinear):
    """Through MKL, which has only float32, but is about a fifth faster there."""

    def pack(self, weight: Tensor) -> None:
        self.packed = None  # the buffer is mostly untouched padding, which stays free only if the new one reuses it
        self.packed = torch.ops.mkl._mkl_reorder_linear_weight(weight.detach().to(self.dtype), _TYPICAL_ROWS)
        self.shape_only = torch.zeros(()).expand(weight.shape)

    def forward(self, inputs: Tensor) -> Tensor:
        # The layout serves any number of rows, but torch uses it only when told that it was made for this many.
        rows = inputs.numel() // inputs.shape[-1]
        return torch.ops.mkl._mkl_linear(inputs, self.packed, self.shape_only, self.bias, rows)


def pack_linear_layers(model: nn.Module) -> dict[str, nn.Linear]:
    """Replace the layers that can be packed. Returns the originals, by name."""
    if not torch.backends.mkldnn.is_available() or not hasattr(torch.ops.mkldnn, "_reorder_linear_weight"):
        return {}
    originals = {
        name: module
        for name, module in model.named_modules()
        if type(module) is nn.Linear
        and module.weight.is_cpu
        and (module.weight.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())
    }
    for name, linear in originals.items():
        has_mkl = linear.weight.dtype == torch.float32 and hasattr(torch.ops.mkl, "_mkl_linear")
        model.set_submodule(name, (MklLinear if has_mkl else PackedLinear)(linear))
    return originals
