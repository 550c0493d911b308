"""The deep and cross network (Wang et al., 2017)."""

from collections.abc import Iterable

from torch import Tensor, nn

from fastfm.layers import CrossNetwork
from fastfm.layers.features import Features
from fastfm.layers.hooks import is_plain
from fastfm.layers.mlp import Activation
from fastfm.models.deep import DeepModel
from fastfm.ops.checks import whole


class DCN(DeepModel):
    """logit = bias + sum_i w_i x_i + cross_head(cross(flatten(e))) + head(MLP(flatten(e)))."""

    def __init__(
        self,
        features: Features,
        dim: int = 16,
        *,
        cross_layers: int = 3,
        hidden: Iterable[int] = (256, 128),
        dropout: float = 0.0,
        batch_norm: bool = False,
        activation: Activation = "relu",
        dense_dim: int = 0,
        linear_dense_dim: int = 0,
        num_fields: int | None = None,
        pooling: str = "mean",
        sparse: bool = False,
    ) -> None:
        super().__init__(
            features,
            dim,
            hidden=hidden,
            dropout=dropout,
            batch_norm=batch_norm,
            activation=activation,
            dense_dim=dense_dim,
            linear_dense_dim=linear_dense_dim,
            num_fields=num_fields,
            pooling=pooling,
            sparse=sparse,
        )
        self.cross = CrossNetwork(self.num_fields * dim, whole("cross_layers", cross_layers))
        self.cross_head = nn.Linear(self.num_fields * dim, 1, bias=False)

    def terms(
        self, ids: Tensor, values: Tensor | None, offsets: Tensor | None, dense: Tensor | None
    ) -> Tensor:
        x = self.embedding(ids, values, offsets).flatten(1)
        if is_plain(self.cross, CrossNetwork) and is_plain(self.cross_head, nn.Linear):
            crossed = self.cross.project(x, self.cross_head.weight)
        else:
            crossed = self.cross_head(self.cross(x))
        terms = self.linear.sum(ids, values, offsets) + crossed + self.mlp_head(x, dense)
        return terms.squeeze(1)
