"""Seeded random calls. `--hypothesis-profile=fuzz` makes a hundred times as many."""

import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from op_cases import DTYPES, FIELD_AWARE, map_tensors, random_case

FACTOR = 100 if settings.get_current_profile_name() == "fuzz" else 1


def random_runs(count):
    """Runs a test that takes `rng` so many times, with the same seeds in every run."""
    options = settings(
        max_examples=FACTOR * count,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    return lambda test: options(given(rng=st.randoms(use_true_random=True).map(_seed_torch))(test))


def _seed_torch(rng):
    torch.manual_seed(rng.getrandbits(63))
    return rng


def size(rng, low, high):
    """Small ones are as likely as large ones."""
    return int((high - low + 2) ** rng.random()) - 1 + low


def transposed(tensor):
    order = list(reversed(range(tensor.ndim)))
    return tensor.permute(order).contiguous().permute(order)


def every_other(tensor):
    return torch.stack([tensor, tensor], -1)[..., 1]


def cut_from_longer_rows(tensor):
    return torch.cat([tensor[..., :1], tensor, tensor], -1)[..., 1 : 1 + tensor.shape[-1]]


LAYOUTS = [transposed, every_other, cut_from_longer_rows]


def relaid(layout, tensor):
    return layout(tensor.detach()).requires_grad_(tensor.requires_grad)


ID_PATTERNS = [
    lambda u: u,
    lambda u: u**8,
    lambda u: u.flatten().sort().values.view_as(u),
    lambda u: u.round() * 0.999999,  # the first row and the last
    lambda u: u * 0 + 0.5,
]


def with_other_ids(rng, arguments):
    """Each field gets more rows, and the ids one of the patterns."""
    times = size(rng, 1, max(1, 100_000 // arguments["weight"].numel()))
    ids, changed = arguments["ids"], {}
    for name in {"weight", "linear"} & set(arguments):
        table = arguments[name]
        changed[name] = table.new_empty(times * len(table), table.shape[1]).normal_()
        changed[name].requires_grad_()
    u = rng.choice(ID_PATTERNS)(torch.rand(ids.shape, dtype=torch.float64, device=ids.device))
    if "field_starts" in arguments:
        changed["field_starts"] = times * arguments["field_starts"]
        return arguments | changed | {"ids": times * ids + (times * u).to(ids.dtype)}
    return arguments | changed | {"ids": (len(changed["weight"]) * u).to(ids.dtype)}


def random_call(rng, target):
    """An op and its arguments: any options, shape, dtype, strides and ids."""
    case = random_case(rng)
    most = (9, 6, 20) if target.interpreted else (2000, 200, 140)
    batch, fields, dim = size(rng, 0, most[0]), size(rng, 1, most[1]), size(rng, 1, most[2])
    is_square = case.op in FIELD_AWARE or "attention" in case.op
    fields = min(fields, 40) if is_square else fields
    shape = min(batch, 1 + 200_000 // (fields ** (1 + is_square) * dim)), fields, dim
    if target.backend == "triton":
        shape = case.within_triton_limits(shape)
    # Triton's attention has lower limits in float64.
    narrow = target.backend == "triton" and "attention" in case.op
    dtypes = DTYPES[:2] if case.sparse else DTYPES
    dtype = rng.choice([d for d in dtypes if not (narrow and d.itemsize == 8)])
    arguments = case.arguments(shape, dtype, target.device)
    if case.looks_up:
        arguments = with_other_ids(rng, arguments)
    layouts = [*LAYOUTS, *[torch.clone] * 3]
    return case, map_tensors(lambda x: relaid(rng.choice(layouts), x), arguments)
