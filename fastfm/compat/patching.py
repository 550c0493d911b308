"""patch(): gives a peer's modules faster forwards, in place.

A module gets a subclass of its own class, and is otherwise untouched. A forward set on the instance
would still point at the original from a shallow copy, such as DataParallel's replicas.
"""

from functools import cache, wraps
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from fastfm.compat import deepctr, fuxictr, pytorch, torchfm
from fastfm.compat.rules import Rule, author

RULES: dict[str, Rule] = deepctr.RULES | fuxictr.RULES | pytorch.RULES | torchfm.RULES
SPARSE_CHECKS = deepctr.check_sparse, fuxictr.check_sparse, pytorch.check_sparse


def patch(model: nn.Module, *, sparse: bool = False) -> list[str]:
    """Speeds up the layers of DeepCTR-Torch, torchfm and FuxiCTR, and nn.EmbeddingBag, in place.

    Returns the names of the modules that it changed, as in `named_modules()`. `sparse=True` also
    gives every embedding table sparse gradients, for `fastfm.optim`. Where the model's own settings
    would defeat that, it raises ValueError and changes nothing.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
    modules = dict(model.named_modules())
    if sparse:
        for name, module in modules.items():
            for check in SPARSE_CHECKS:
                if cause := check(module):
                    raise ValueError(f"{name or 'the model'} cannot have sparse gradients: {cause}")

    changed = set()
    # Children first, since a whole model's rule builds on theirs.
    for name, module in reversed(modules.items()):
        if sparse and isinstance(module, pytorch.TABLES) and not module.sparse:
            module.sparse = True
            changed.add(name)
        rule = RULES.get(author(module))
        if rule is not None and _is_untouched(module) and rule.fits(module):
            peer_class: type = type(module)
            module.__class__ = _patched_class(peer_class, author(module))
            changed.add(name)
    return [name for name in modules if name in changed]


def _is_untouched(module: nn.Module) -> bool:
    # Parametrizing swaps the class too, and could not be undone through ours.
    return not (
        hasattr(module, "fastfm_rule")
        or "forward" in vars(module)
        or parametrize.is_parametrized(module)
    )


@cache
def _patched_class(peer_class: Any, rule_name: str) -> Any:
    rule, peer_forward = RULES[rule_name], peer_class.forward

    @wraps(peer_forward)
    def forward(self: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        result = rule.forward(self, *arguments, **keywords) if rule.fits(self) else None
        return peer_forward(self, *arguments, **keywords) if result is None else result

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        # Pickle could not find this class by its name.
        _, _, *contents = peer_class.__reduce_ex__(self, 2)
        return empty_patched_module, (peer_class, rule_name), *contents

    members = {
        "forward": forward,
        "__reduce_ex__": reduce,
        "fastfm_rule": rule_name,
        "__module__": peer_class.__module__,  # by which torch.fx knows not to trace into it
    }
    return type(peer_class)(f"Fused{peer_class.__name__}", (peer_class,), members)


def empty_patched_module(peer_class: type, rule_name: str) -> Any:
    """Users' pickles name this function, and the keys of RULES."""
    kind = _patched_class(peer_class, rule_name)
    return kind.__new__(kind)
