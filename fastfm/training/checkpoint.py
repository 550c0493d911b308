"""What a run needs to go on from its last finished epoch."""

import json
import logging
from dataclasses import asdict, dataclass
from pathlib import Path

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
        tree, arrays = dataset.coding.state()
        samples = (x.numpy() for part in dataset.parts.values() for x in part.tensors.values())
        settings = {k: v for k, v in asdict(recipe.settings).items() if k != "epochs"}
        run = {"model": recipe.model, "dim": recipe.dim, "seed": trainer.seed, **settings}
        run["data or columns"] = storage.checksum(json.dumps(tree), [*arrays.values(), *samples])
        if trainer.progress.valid_before is not None:
            run["--init"] = storage.checksum("", (x.numpy() for x in trainer.best_weights.values()))
        return cls(path, json.loads(json.dumps(run)))  # as it will come back

    def save(self, trainer: Trainer) -> None:
        progress = trainer.progress
        tensors = storage.prefixed("model", trainer.model.state_dict())
        if progress.best_epoch != progress.epochs or progress.first_round == progress.epochs:
            tensors |= storage.prefixed("best", trainer.best_weights)
        for index, state in trainer.optimizer.state_dict()["state"].items():
            tensors |= storage.prefixed(f"optimizer.{index}", state)
        tree = {"run": self.run, "progress": asdict(progress)}
        storage.write(self.path, "checkpoint", tree, tensors)

    def restore(self, trainer: Trainer) -> None:
        """Without a file there is no finished epoch, and the run starts from the beginning."""
        if not self.path.exists():
            log.warning(f"there is no {self.path}, so this run starts from the beginning")
            return
        tree, arrays = storage.read(self.path, "checkpoint")
        for name in [*self.run, *tree["run"]]:
            if tree["run"].get(name) != self.run.get(name):
                raise ValueError(
                    f"{self.path} is from a run with another {name}; "
                    "repeat that run's options, or leave out --resume"
                )
        trainer.progress = Progress(**tree["progress"])
        if trainer.progress.epochs > trainer.settings.epochs:
            raise ValueError(f"{self.path} is past epoch {trainer.settings.epochs} already")
        weights = storage.tensors_under("model", arrays)
        trainer.model.load_state_dict(weights)
        trainer.best_weights = storage.tensors_under("best", arrays) or weights
        optimizer = trainer.optimizer.state_dict()
        for name, tensor in storage.tensors_under("optimizer", arrays).items():
            index, slot = name.split(".")
            optimizer["state"].setdefault(int(index), {})[slot] = tensor
        trainer.optimizer.load_state_dict(optimizer)
        log.info(f"going on after epoch {trainer.progress.epochs}")
