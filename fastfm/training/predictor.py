"""A model with all that it needs to score raw rows, and its file."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fastfm.data.parallel import in_parallel
from fastfm.data.rows import Array, Source, quoted
from fastfm.data.samples import Samples
from fastfm.distributed import whole_state_dict
from fastfm.distributed.ranks import ranks_of
from fastfm.layers import FieldEmbedding
from fastfm.models import MODELS, Model
from fastfm.training import storage
from fastfm.training.coding import Coding, Roles
from fastfm.training.metrics import Metrics
from fastfm.training.recipes import RECIPES, Pace, Recipe
from fastfm.training.scoring import outputs_of


@dataclass
class Predictor:
    """`name`, `dim` and `options` say how the model was built. Its tables may have spare rows."""

    model: Model
    coding: Coding
    name: str
    dim: int
    options: dict[str, Any]
    pace: Pace | None = None  # of its first training

    @classmethod
    def build(cls, recipe: Recipe, coding: Coding, rows: int | None = None) -> "Predictor":
        encoder = coding.encoder
        layout: dict[str, Any] = {
            "num_fields": len(encoder.fields) or None,
            "pooling": encoder.pooling,
        }
        model = MODELS[recipe.model](rows or encoder.rows, recipe.dim, **layout, **recipe.options)
        return cls(model, coding, recipe.model, recipe.dim, recipe.options)

    @property
    def tables(self) -> dict[str, FieldEmbedding]:
        modules = self.model.named_modules()
        return {f"{name}.weight": m for name, m in modules if isinstance(m, FieldEmbedding)}

    def recipe(self) -> Recipe:
        """To train this model on."""
        assert self.pace is not None
        return RECIPES[self.name].changed(self.dim, self.options).after(self.pace)

    def start_at(self, baseline: float) -> None:
        """A random last layer would add noise that a small file has too few steps to undo."""
        nn.init.constant_(self.model.bias, baseline)
        head = getattr(self.model, "head", None)
        if hasattr(self.model, "mlp") and head is not None and head.out_features == 1:
            nn.init.zeros_(head.weight)

    @torch.no_grad()
    def add_rows(self, former_rows: Array) -> None:
        """The encoder's last rows are new. Each starts as a copy of the row that it shared."""
        rows, former = self.coding.encoder.rows, torch.from_numpy(former_rows)
        new = torch.arange(rows - len(former), rows)[former >= 0]
        for table in self.tables.values():
            if rows > table.num_embeddings:
                # With room to spare, so that many small calls do not each copy the table.
                table.grow(max(rows, table.num_embeddings * 9 // 8))
            table.weight[new] = table.weight[former[former >= 0]]

    def outputs(self, source: Source, roles: Roles) -> Iterator[tuple[Tensor, Samples]]:
        """The model's raw outputs, a chunk at a time."""
        chunks = self.coding.read(source, roles)
        for samples in in_parallel(lambda rows: self.coding.encode(rows, roles), chunks):
            yield outputs_of(self.model, samples), samples

    def evaluate(self, source: Source, roles: Roles) -> Metrics:
        self.coding.check_roles(roles)
        kept: dict[str, list[Tensor]] = {}
        for outputs, samples in self.outputs(source, roles):
            for name, tensor in (samples.tensors | {"outputs": outputs}).items():
                if name in ("outputs", "labels", "weights", "groups"):
                    kept.setdefault(name, []).append(tensor)
        if not kept:
            raise ValueError(f"{source.name} has no rows")
        joined = {name: torch.cat(parts) for name, parts in kept.items()}
        if "weights" in joined and not joined["weights"].any():
            raise ValueError(f"{source.name}: the weights are all zero")
        outputs = joined.pop("outputs")
        return self.coding.task.metrics(outputs, Samples(torch.empty(0), None, None, **joined))

    def save(self, path: Path) -> None:
        ranks = ranks_of(self.model)
        weights = self.model.state_dict() if ranks.group is None else whole_state_dict(self.model)
        with ranks.together():
            if ranks.rank == 0:
                self._write(path, weights)

    def _write(self, path: Path, weights: dict[str, Tensor]) -> None:
        tree, arrays = self.coding.state()
        weights |= {name: weights[name][: self.coding.encoder.rows] for name in self.tables}
        model = {"name": self.name, "dim": self.dim, "options": self.options}
        tree["pace"] = asdict(self.pace) if self.pace else None
        storage.write(
            path, "model", {"model": model, **tree}, arrays | storage.prefixed("model", weights)
        )

    @classmethod
    def load(cls, path: Path) -> "Predictor":
        """On the CPU."""
        tree, arrays = storage.read(path, "model")
        name, dim, options = (tree["model"][key] for key in ("name", "dim", "options"))
        if name not in MODELS:
            raise ValueError(f"{path} holds a {quoted(name)} model, which needs a newer fastfm")
        weights = storage.tensors_under("model", arrays)
        with torch.random.fork_rng([]):
            predictor = cls.build(Recipe(name, options, dim=dim), Coding.restore(tree, arrays), 1)
        for key, table in predictor.tables.items():
            table.replace_rows(weights[key])
        predictor.model.load_state_dict(weights, assign=True)
        predictor.model.eval()
        predictor.pace = Pace(**tree["pace"])
        return predictor
