"""Linear layers whose weights are laid out for oneDNN once, instead of at every call.

Decoding multiplies a few rows by each weight, where that layout change is about half of a CPU's work.
"""

import torch
from torch import Tensor, nn

_TYPICAL_ROWS = 32


class PackedLinear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.bias, self.dtype = linear.bias, linear.weight.dtype
        self.pack(linear.weight)

    def pack(self, weight: Tensor) -> None:
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach().to(self.dtype), _TYPICAL_ROWS)

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(inputs, self.packed, self.bias, "none", [], "")


def pack_linear_layers(model: nn.Module) -> dict[str, nn.Linear]:
    """Replace the layers that oneDNN can run. Returns the originals, by name."""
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
        model.set_submodule(name, PackedLinear(linear))
    return originals
