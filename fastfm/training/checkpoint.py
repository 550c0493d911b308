"""What a run needs to go on from its last finished epoch."""

import json
import logging
from collections import ChainMap
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from fastfm.distributed import checkpoint as shards
from fastfm.distributed.sharding import SHARD, checked_sharded, common_name
from fastfm.training import storage
from fastfm.training.dataset import Dataset
from fastfm.training.loop import Trainer
from fastfm.training.recipes import Recipe
from fastfm.training.schedule import Progress

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    """`run` tells runs apart by all but their limit on epochs, which a later one may raise."""

    path: Path
    run: dict[str, object]

    @classmethod
    def of(cls, path: Path, dataset: Dataset, recipe: Recipe, trainer: Trainer) -> "Checkpoint":
        settings = {k: v for k, v in asdict(recipe.settings).items() if k != "epochs"}
        run = {"model": recipe.model, "dim": recipe.dim, "seed": trainer.seed, **settings}
        run["data or columns"] = dataset.checksum()
        if trainer.progress.valid_before is not None:
            run["--init"] = cls._start_checksum(trainer)
        return cls(path, json.loads(json.dumps(run)))  # as it will come back

    @staticmethod
    def _start_checksum(trainer: Trainer) -> int:
        return storage.checksum("", (x.numpy() for x in trainer.best_weights.values()))

    def save(self, trainer: Trainer) -> None:
        progress, weights = trainer.progress, {"model": trainer.model.state_dict()}
        if _keeps_other_weights(progress):
            weights["best"] = trainer.best_weights
        self._write(trainer, weights, {"run": self.run, "progress": asdict(progress)})

    def restore(self, trainer: Trainer) -> None:
        """Without a file there is no finished epoch, and the run starts from the beginning."""
        if self._exists():
            self._read(trainer)
            log.info(f"going on after epoch {trainer.progress.epochs}")
        else:
            log.info(f"there is no {self.path}, so this run starts from the beginning")

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)

    def _exists(self) -> bool:
        return self.path.exists()

    def _write(self, trainer: Trainer, weights: dict[str, Any], tree: dict[str, Any]) -> None:
        states = trainer.optimizer.state_dict()["state"]
        parts = weights | {f"optimizer.{index}": state for index, state in states.items()}
        tensors = ChainMap(*(storage.prefixed(name, part) for name, part in parts.items()))
        storage.write(self.path, "checkpoint", tree, tensors)

    def _read(self, trainer: Trainer) -> None:
        tree, arrays = storage.read(self.path, "checkpoint")
        trainer.progress = self._checked_progress(tree, trainer)
        weights = storage.tensors_under("model", arrays)
        trainer.model.load_state_dict(weights)
        trainer.best_weights = storage.tensors_under("best", arrays) or weights
        optimizer = trainer.optimizer.state_dict()
        for name, tensor in storage.tensors_under("optimizer", arrays).items():
            index, slot = name.split(".")
            optimizer["state"].setdefault(int(index), {})[slot] = tensor
        trainer.optimizer.load_state_dict(optimizer)

    def _checked_progress(self, tree: dict[str, Any], trainer: Trainer) -> Progress:
        for name in [*self.run, *tree["run"]]:
            if tree["run"].get(name) != self.run.get(name):
                raise ValueError(
                    f"{self.path} is from a run with another {name}; "
                    "repeat that run's options, or leave out --resume"
                )
        progress = Progress(**tree["progress"])
        if progress.epochs > trainer.settings.epochs:
            raise ValueError(f"{self.path} is past epoch {trainer.settings.epochs} already")
        return progress


class ShardedCheckpoint(Checkpoint):
    """A folder, to which each rank writes its part."""

    @staticmethod
    def _start_checksum(trainer: Trainer) -> int:
        """Of the dense weights, which are the same on any number of ranks."""
        weights = trainer.best_weights.items()
        return storage.checksum(
            "", (x.numpy() for name, x in weights if not common_name(name).endswith(SHARD))
        )

    def remove(self) -> None:
        shards.remove(self.path)

    def _exists(self) -> bool:
        return (self.path / shards.INDEX).exists()

    def _write(self, trainer: Trainer, weights: dict[str, Any], tree: dict[str, Any]) -> None:
        shards.write(self.path, checked_sharded(trainer.model), weights, trainer.optimizer, tree)

    def _read(self, trainer: Trainer) -> None:
        trainer.progress = self._checked_progress(shards.read_index(self.path)["extra"], trainer)
        trainer.keep_weights()
        weights = {"model": trainer.model.state_dict()}
        if has_best := _keeps_other_weights(trainer.progress):
            weights["best"] = trainer.best_weights
        shards.read(self.path, checked_sharded(trainer.model), weights, trainer.optimizer)
        if not has_best:
            trainer.keep_weights()


def _keeps_other_weights(progress: Progress) -> bool:
    return progress.best_epoch != progress.epochs or progress.first_round == progress.epochs
