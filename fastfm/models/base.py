"""What the models share: their tables, and their input."""

import torch
from torch import Tensor, nn

from fastfm import ops
from fastfm.layers import FieldEmbedding
from fastfm.layers.features import Features
from fastfm.ops.checks import FLOATS, check_tensor, wrong_shape


class Model(nn.Module):
    """Called as model(ids, values=None, offsets=None, *, dense=None), which gives logits [B].

    `features` lists each field's size, and ids count from 0 in each; or it is the number of rows,
    and ids are global. Ids are [B, F], or [N] with `offsets`:

    - With field sizes or `num_fields`, offsets is [B * F + 1], and `pooling` ("mean" or "sum")
      makes one vector of each field's bag.
    - With neither, offsets is [B + 1], and every pair of ids in a sample interacts.

    `sparse=True` gives the tables sparse gradients.
    """

    # Whether it works on one vector for each field, and so must know the field of a ragged id.
    weighs_fields = False

    def __init__(
        self, features: Features, num_fields: int | None, pooling: str, sparse: bool
    ) -> None:
        super().__init__()
        self.linear = FieldEmbedding(
            features, 1, num_fields=num_fields, pooling=pooling, sparse=sparse, init_std=0.0
        )
        self.bias = nn.Parameter(torch.zeros(1))

    def reset_parameters(self) -> None:
        """Resets this module's own parameters; as in torch, each child resets its own."""
        nn.init.zeros_(self.bias)

    def tables(self) -> list[nn.Parameter]:
        """The parameters that are indexed by id."""
        tables = (module for module in self.modules() if isinstance(module, nn.Embedding))
        return [parameter for table in tables for parameter in table.parameters()]


class PairModel(Model):
    """A model with an embedding table beside its linear one."""

    embedding_std = 0.01

    def __init__(
        self,
        features: Features,
        dim: int = 16,
        *,
        num_fields: int | None = None,
        pooling: str = "mean",
        sparse: bool = False,
    ) -> None:
        super().__init__(features, num_fields, pooling, sparse)
        self.embedding = FieldEmbedding(
            self.linear.layout.features,
            dim,
            num_fields=num_fields,
            pooling=pooling,
            sparse=sparse,
            init_std=self.embedding_std,
        )

    def interact(
        self, ids: Tensor, values: Tensor | None, offsets: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """P [B, dim], the Bi-Interaction of the embeddings, and L [B], the bias and linear term."""
        table = self.embedding
        if table.pools_fields(offsets):
            pairs = ops.bi_interaction(table(ids, values, offsets))
            return pairs, self.linear.sum(ids, values, offsets).squeeze(1) + self.bias
        options = table.lookup_options(ids, offsets)
        pairs, first = ops.lookup_bi_interaction(
            ids, table.weight, values, offsets, linear=self.linear.weight, **options
        )
        assert first is not None
        return pairs, first + self.bias


def refuse_dense(model: Model, dense: Tensor | None) -> None:
    if dense is not None:
        raise ValueError(
            f"dense joins an MLP's input, and {type(model).__name__} has no MLP; "
            "give each number a field of size 1 and pass it in values"
        )


def join_dense(x: Tensor, dense: Tensor | None, dense_dim: int) -> Tensor:
    """An MLP's input: x [B, width] beside dense [B, dense_dim]."""
    if dense is None:
        if dense_dim:
            raise ValueError(f"dense is missing, but the model was built with {dense_dim=}")
        return x
    check_tensor("dense", dense, FLOATS, x.device)
    if dense.shape != (x.shape[0], dense_dim):
        raise wrong_shape("dense", dense, f"[B, dense_dim] = [{x.shape[0]}, {dense_dim}]")
    return torch.cat([x, dense.to(x.dtype)], 1)
