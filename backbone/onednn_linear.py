"""A linear layer that calls oneDNN on the CPUs where `nn.Linear` is slower.

In fp32, torch uses MKL, which does not use AVX-512 on AMD CPUs. In bf16, it writes the bias to the
whole output before the product.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

CPU_HAS_BF16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
IS_MKL_SLOW = (
    torch.backends.mkl.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and "AMD" in torch.cpu.get_capabilities()["cpu_name"]
)
IS_FASTER_BY_DTYPE = {torch.float32: IS_MKL_SLOW, torch.bfloat16: CPU_HAS_BF16}
MIN_WEIGHT_COUNT = 128 * 128
"""Below this size, oneDNN's call overhead exceeds its gain."""


def _apply_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")  # noqa: SLF001


class _OneDnnFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return _apply_linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        # oneDNN's product is not differentiable, so a second derivative cannot use it.
        use_onednn = gradient.dtype == torch.float32 and not torch.is_grad_enabled()
        linear = _apply_linear if use_onednn else nn.functional.linear
        rows = gradient.flatten(0, -2)
        return (
            linear(gradient, weight.T) if needs_x else None,
            linear(rows.T, x.flatten(0, -2).T) if needs_weight else None,
            rows.sum(0) if needs_bias else None,
        )


class OneDnnLinear(nn.Linear):
    """Shares the parameters of `linear`, and uses oneDNN in eager mode where that is faster."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__(linear.in_features, linear.out_features, bias=False, device="meta")
        self.weight = linear.weight
        self.bias = linear.bias

    def forward(self, x: Tensor) -> Tensor:
        is_traced = (
            torch.compiler.is_compiling()
            or torch._C._are_functorch_transforms_active()  # noqa: SLF001
            or is_in_torch_dispatch_mode()  # FLOP counters have no formula for oneDNN's operator
        )
        is_faster = x.is_cpu and IS_FASTER_BY_DTYPE.get(x.dtype) and torch.backends.mkldnn.enabled
        if is_faster and not is_traced and not torch.is_autocast_enabled("cpu"):
            return _OneDnnFunction.apply(x, self.weight, self.bias)
        return super().forward(x)


def replace_linear_layers(block: nn.Module) -> None:
    """Replace the large `nn.Linear` layers of `block` with `OneDnnLinear`, if this CPU gains."""
    if not any(IS_FASTER_BY_DTYPE.values()):
        return
    for name, module in list(block.named_modules()):
        if type(module) is nn.Linear and module.weight.numel() >= MIN_WEIGHT_COUNT:
            block.set_submodule(name, OneDnnLinear(module))
