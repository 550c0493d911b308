"""Gradient clipping that takes sparse gradients too."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fastfm.optim.gradients import clipping_scale, merged_gradients, total_norm


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """torch.nn.utils.clip_grad_norm_, with a sparse gradient counting as its dense form.

    Returns the norm before clipping. `foreach` has no effect.
    """
    if not float(max_norm) >= 0:
        raise ValueError(f"max_norm must be at least 0, not {max_norm}")
    if not float(norm_type) > 0:
        raise ValueError(f"norm_type must be above 0, not {norm_type}")
    tensors = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    norm = total_norm(merged_gradients(tensors), float(norm_type))
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(f"the gradients' norm is {norm.item()}, so they cannot be clipped")
    scale = clipping_scale(norm, float(max_norm))
    # A sparse gradient may share its values with any other gradient. So those come first, and get
    # new values.
    for tensor in tensors:
        if (grad := tensor.grad) is not None and grad.is_sparse:
            values = grad._values() * scale.to(grad.device)
            tensor.grad = torch.sparse_coo_tensor(
                grad._indices(), values, grad.shape, check_invariants=False
            )
    for tensor in tensors:
        if (grad := tensor.grad) is not None and not grad.is_sparse:
            grad.mul_(scale.to(grad.device))
    return norm
