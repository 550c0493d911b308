"""Lookups in an embedding table. They differ only in how they pool a bag's rows.

With e_i = values_i * weight[ids_i], they share these arguments:

- `ids`: int32 or int64, [B, F]. With `offsets` [B + 1] they are ragged, [N], and bag n is
  ids[offsets[n] : offsets[n + 1]].
- `weight`: the table, [V, K].
- `values`: any float dtype, in the shape of `ids`. None stands for ones.
- `padding_idx`: a row of the table that counts as absent and gets no gradient.
- `field_starts`: [F + 1]. With it, ids count from 0 inside each field and are checked against it.
  Ragged bag n belongs to field n mod F.
- `sparse`: gives the tables sparse COO gradients. They must be float32 or float64.
"""

from torch import Tensor

from fastfm import reference
from fastfm.ops.backend import choose_backend
from fastfm.ops.lookup.function import fused_lookup
from fastfm.ops.lookup.inputs import check_field_vectors, check_lookup


def embedding(
    ids: Tensor,
    weight: Tensor,
    values: Tensor | None = None,
    *,
    padding_idx: int | None = None,
    field_starts: Tensor | None = None,
    sparse: bool = False,
) -> Tensor:
    """[B, F] -> [B, F, K]: e."""
    padding_row = check_lookup(ids, weight, values, None, None, field_starts, padding_idx, sparse)
    backend = choose_backend(weight)
    if backend == "reference":
        return reference.embedding(
            ids, weight, values, padding_idx=padding_idx, field_starts=field_starts, sparse=sparse
        )
    return fused_lookup(
        ids, weight, values, None, None, field_starts, padding_row, "none", backend, sparse
    )[0]


def embedding_bag(
    ids: Tensor,
    weight: Tensor,
    values: Tensor | None = None,
    offsets: Tensor | None = None,
    *,
    mode: str = "sum",
    padding_idx: int | None = None,
    field_starts: Tensor | None = None,
    sparse: bool = False,
) -> Tensor:
    """[B, F], or [N] with offsets -> [B, K]: each bag's sum of e.

    `mode="mean"` divides by the number of ids that are not padding. An empty bag gives zeros.
    """
    if mode not in ("sum", "mean"):
        raise ValueError(f'mode must be "sum" or "mean", not {mode!r}')
    padding_row = check_lookup(
        ids, weight, values, offsets, None, field_starts, padding_idx, sparse
    )
    backend = choose_backend(weight)
    if backend == "reference":
        return reference.embedding_bag(
            ids,
            weight,
            values,
            offsets,
            mode=mode,
            padding_idx=padding_idx,
            field_starts=field_starts,
            sparse=sparse,
        )
    return fused_lookup(
        ids, weight, values, offsets, None, field_starts, padding_row, mode, backend, sparse
    )[0]


def lookup_bi_interaction(
    ids: Tensor,
    weight: Tensor,
    values: Tensor | None = None,
    offsets: Tensor | None = None,
    *,
    linear: Tensor | None = None,
    padding_idx: int | None = None,
    field_starts: Tensor | None = None,
    sparse: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """[B, F], or [N] with offsets -> (pairs [B, K], first [B]), without building [B, F, K].

    `pairs` is the sum over i < j of e_i * e_j. `first` is the sum of values_i * linear[ids_i],
    where `linear` is [V, 1], or None without it.
    """
    padding_row = check_lookup(
        ids, weight, values, offsets, linear, field_starts, padding_idx, sparse
    )
    backend = choose_backend(weight)
    if backend == "reference":
        return reference.lookup_bi_interaction(
            ids,
            weight,
            values,
            offsets,
            linear=linear,
            padding_idx=padding_idx,
            field_starts=field_starts,
            sparse=sparse,
        )
    pairs, first, _ = fused_lookup(
        ids, weight, values, offsets, linear, field_starts, padding_row, "pairs", backend, sparse
    )
    return pairs, first


def field_aware_products(
    ids: Tensor,
    weight: Tensor,
    values: Tensor | None = None,
    *,
    padding_idx: int | None = None,
    field_starts: Tensor | None = None,
    sparse: bool = False,
) -> Tensor:
    """[B, F] -> [B, F (F - 1) / 2]: values_i values_j <W[ids_i, j], W[ids_j, i]> for each i < j.

    `weight` [V, F * K] is read as W [V, F, K]. Pairs are in the order of `torch.triu_indices`.
    """
    padding_row = check_lookup(ids, weight, values, None, None, field_starts, padding_idx, sparse)
    check_field_vectors(ids, weight)
    backend = choose_backend(weight)
    if backend == "reference":
        return reference.field_aware_products(
            ids, weight, values, padding_idx=padding_idx, field_starts=field_starts, sparse=sparse
        )
    inputs = ids, weight, values, None, None, field_starts, padding_row
    return fused_lookup(*inputs, "field_products", backend, sparse)[0]


def field_aware_fm(
    ids: Tensor,
    weight: Tensor,
    values: Tensor | None = None,
    *,
    linear: Tensor | None = None,
    padding_idx: int | None = None,
    field_starts: Tensor | None = None,
    sparse: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """[B, F] -> (pairs [B], first [B]): the sum of `field_aware_products`, which it never builds.

    `first` is as in `lookup_bi_interaction`.
    """
    padding_row = check_lookup(ids, weight, values, None, linear, field_starts, padding_idx, sparse)
    check_field_vectors(ids, weight)
    backend = choose_backend(weight)
    if backend == "reference":
        return reference.field_aware_fm(
            ids,
            weight,
            values,
            linear=linear,
            padding_idx=padding_idx,
            field_starts=field_starts,
            sparse=sparse,
        )
    inputs = ids, weight, values, None, linear, field_starts, padding_row
    return fused_lookup(*inputs, "field_sum", backend, sparse)[:2]
