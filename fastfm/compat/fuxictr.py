"""The rules for FuxiCTR's layers."""

from typing import Any

from torch import Tensor

from fastfm.compat.rules import Rule, author, excitation_rule, pair_sums, reweighted


def _inner_products(layer: Any, feature_emb: Tensor) -> Tensor | None:
    return pair_sums(feature_emb, layer._output_type == "product_sum")


def _squeeze_excitation(layer: Any, feature_emb: Tensor) -> Tensor | None:
    return reweighted(layer, feature_emb)


LAYERS = "fuxictr.pytorch.layers"
RULES = {
    f"{LAYERS}.interactions.inner_product.InnerProductInteraction": Rule(
        _inner_products,
        lambda layer: getattr(layer, "_output_type", None) in ("product_sum", "bi_interaction"),
    ),
    f"{LAYERS}.attentions.squeeze_excitation.SqueezeExcitation": excitation_rule(
        _squeeze_excitation
    ),
}


def check_sparse(module: Any) -> str | None:
    if author(module, "train_step").startswith("fuxictr."):
        return (
            "FuxiCTR's train_step calls torch's clip_grad_norm_, which raises on them; "
            "override it to call fastfm.optim.clip_grad_norm_"
        )
    if (
        author(module, "regularization_loss").startswith("fuxictr.")
        and module._embedding_regularizer
    ):
        return "embedding_regularizer penalises whole tables, which makes their gradients dense"
    return None
