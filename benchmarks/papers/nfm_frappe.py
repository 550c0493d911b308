"""NFM on Frappe by RMSE, with the recipe of He and Chua (2017).

python benchmarks/papers/nfm_frappe.py TRAIN VALID TEST
"""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import torch
from common import dataset_of, parser_for, run
from torch import Tensor

import fastfm
from fastfm.data.samples import Samples
from fastfm.data.splits import TEST, TRAINING, VALIDATION
from fastfm.environment import choose_device
from fastfm.training import loader
from fastfm.training.dataset import Dataset
from fastfm.training.job import Paths
from fastfm.training.scoring import outputs_of

MODEL = {"dim": 64, "hidden": [64], "batch_norm": True, "pool_dropout": 0.5, "dropout": 0.2}
ADAGRAD = {"lr": 0.05, "initial_accumulator_value": 1e-8, "eps": 0}
BATCH, PATIENCE = 128, 20

log = logging.getLogger("fastfm")


class Result(NamedTuple):
    valid: float
    epoch: int
    test: float


def signs(labels: Tensor) -> Tensor:
    return 2 * labels - 1


def half_squared_error(outputs: Tensor, labels: Tensor) -> Tensor:
    return 0.5 * (outputs - signs(labels)).square().sum()


def rmse(model: fastfm.NFM, samples: Samples) -> float:
    errors = outputs_of(model, samples).clamp(-1, 1) - signs(samples.labels)
    return float(errors.square().mean().sqrt())


def train(dataset: Dataset, seed: int, epochs: int, device: torch.device) -> Result:
    """The epoch with the best validation RMSE."""
    generator, encoder = torch.manual_seed(seed), dataset.coding.encoder
    model = fastfm.NFM(encoder.rows, num_fields=len(encoder.fields), sparse=True, **MODEL)
    optimizer = fastfm.optim.Adagrad(model.to(device).parameters(), **ADAGRAD)
    step = fastfm.TrainStep(model, optimizer, half_squared_error)
    samples, results = loader.placed(dataset.parts[TRAINING], device), []
    for epoch in range(1, epochs + 1):
        model.train()
        order = loader.shuffled(len(samples), BATCH, generator)
        for batch in loader.batches(samples, order, device):
            step(*batch.inputs, target=batch.labels)
        valid, test = (rmse(model, dataset.parts[part]) for part in (VALIDATION, TEST))
        log.info(f"epoch {epoch:>3}  valid RMSE {valid:.4f}")
        results.append(Result(valid, epoch, test))
        if epoch - min(results).epoch >= PATIENCE:
            break
    return min(results)


def main(arguments: Sequence[str]) -> None:
    options = parser_for(__doc__, "train", "valid", "test", seeds=1).parse_args(arguments)
    dataset = dataset_of(Paths(options.train, options.valid, options.test))
    for seed in range(options.seeds):
        valid, epoch, test = train(dataset, seed, options.epochs, choose_device(options.device))
        print(f"seed {seed}: epoch {epoch}, validation RMSE {valid:.4f}, test RMSE {test:.4f}")


if __name__ == "__main__":
    run(main)
