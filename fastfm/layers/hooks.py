"""Tells when a kernel may stand in for a module without anyone missing the call."""

from torch import nn
from torch.nn.modules import module as hooks


def has_global_hooks() -> bool:
    return bool(hooks._has_any_global_hook())


def is_hooked(module: nn.Module) -> bool:
    """By a hook of its own, or by a forward that was set on it."""
    own = module.__dict__
    return bool(
        own["_forward_hooks"]
        or own["_forward_pre_hooks"]
        or own["_backward_hooks"]
        or own["_backward_pre_hooks"]
        or "forward" in own
    )


def runs_only_forward(module: nn.Module) -> bool:
    """Whether calling the module would run its class's forward, and nothing else."""
    return not (is_hooked(module) or has_global_hooks())


def is_plain(module: nn.Module, kind: type) -> bool:
    """Whether calling the module would run that class's forward, and nothing else."""
    return type(module) is kind and runs_only_forward(module)
