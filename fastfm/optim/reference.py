"""The merge and the update rules in plain PyTorch, for devices that have no kernels."""

from collections.abc import Callable

import torch
from torch import Tensor

from fastfm.ops.checks import sum_dtype
from fastfm.optim.inputs import Settings, Update

# The distinct rows [U], and the function that sums values [N, dim] into them, [U, dim].
Merge = tuple[Tensor, Callable[[Tensor], Tensor]]


def merge(entry_rows: Tensor, table_rows: int, parameter: Tensor) -> Merge:
    rows, numbers = entry_rows.unique(return_inverse=True)
    if len(rows) and not 0 <= rows[0] <= rows[-1] < table_rows:
        raise IndexError(
            f"a sparse gradient has row {rows[0] if rows[0] < 0 else rows[-1]}, "
            f"but its parameter has {table_rows} rows"
        )
    return rows, lambda x: x.new_zeros(len(rows), x.shape[1]).index_add_(0, numbers, x)


def count_steps(updates: list[Update]) -> list[Update]:
    """Returns the updates that have anything more to do."""
    if steps := [update.step for update in updates if update.step is not None]:
        torch._foreach_add_(steps, 1)
    return [update for update in updates if update.grad.numel()]


def apply(updates: list[Update]) -> None:
    for update in count_steps(updates):
        _apply_one(update)


def _apply_one(update: Update) -> None:
    rule, table, dim, grad, rows, state, step, s, grad_scale, _ = update
    assert isinstance(s, Settings)
    wide = sum_dtype(table.dtype)
    index = slice(None) if rows is None else rows
    tensors = [table.view(-1, dim), *(x.view(-1, 1 if rule == "rowwise" else dim) for x in state)]
    weight, *moments = (tensor[index].to(wide) for tensor in tensors)
    count = 1 if step is None else step.to(wide)

    grad = grad.view(-1, dim).to(wide) * (s.sign if grad_scale is None else s.sign * grad_scale)
    if s.decay:
        grad = grad + s.decay * weight
    if rule == "sgd":
        direction = grad
    elif rule == "adam":
        moments = [moments[0].lerp(grad, 1 - s.beta1), moments[1].lerp(grad * grad, 1 - s.beta2)]
        mean, square = moments[0] / (1 - s.beta1**count), moments[1] / (1 - s.beta2**count)
        direction = mean / (torch.sqrt(square) + s.eps)
    else:
        squares = (grad * grad).mean(1, keepdim=True) if rule == "rowwise" else grad * grad
        moments = [moments[0] + squares]
        direction = grad / (moments[0].sqrt() + s.eps) / (1 + (count - 1) * s.lr_decay)
    weight = weight * (1 - s.lr * s.decoupled_decay) - s.lr * direction

    for tensor, new in zip(tensors, [weight, *moments], strict=True):
        tensor[index] = new.to(tensor.dtype)
