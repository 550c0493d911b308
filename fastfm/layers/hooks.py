"""Tells when a kernel may stand in for a module without anyone missing the call."""

from torch import nn
from torch.nn.modules import module as hooks


def runs_only_forward(module: nn.Module) -> bool:
    """Whether calling the module would run its class's forward, and nothing else."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or hooks._has_any_global_hook()
    )


def is_plain(module: nn.Module, kind: type) -> bool:
    """Whether calling the module would run that class's forward, and nothing else."""
    return type(module) is kind and runs_only_forward(module)
