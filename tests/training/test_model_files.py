"""Model files, checkpoints, the cache, and training on from a model."""

import json
import os
from pathlib import Path

import pytest
import torch
from data_cases import clicks, write
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import fastfm
from fastfm.training import dataset, job, loop, storage

STORED = Path(__file__).parent / "stored"
ROWS, MODEL = Path("rows.csv"), Path("m")
QUICK = "--model", "fm", "--epochs", 2


@pytest.mark.parametrize("model", sorted(STORED.glob("v*.safetensors")), ids=lambda x: x.name)
def test_files_of_each_version_predict_as_they_did(cli, model):
    """Never write these again: they stand for what users have stored."""
    expected = json.loads(model.with_suffix(".json").read_text())
    found = cli.predict(model, write(ROWS, expected["rows"]))
    assert found == pytest.approx(expected["predictions"], rel=1e-4)


def test_this_version_has_stored_files():
    assert all(
        (STORED / f"v{storage.FORMAT_VERSION}-{x}.safetensors").exists() for x in job.RECIPES
    )


def test_loading_and_saving_changes_no_byte(cli):
    cli.train(write(ROWS, clicks()), "--epochs", 1, "--out", MODEL)
    fastfm.load(MODEL).save("again")
    assert Path("again").read_bytes() == MODEL.read_bytes()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_file_from_the_gpu_predicts_alike_on_both(cli):
    options = "--epochs", 3, "--weight", "site", "--out", MODEL, "--device", "cuda"
    cli.train(write(ROWS, clicks()), *options)
    on_gpu = cli.predict(MODEL, ROWS, "--device", "cuda")
    assert cli.predict(MODEL, ROWS) == pytest.approx(on_gpu, abs=1e-4)


def test_any_damage_is_refused(cli):
    cli.train(write(ROWS, clicks()), *QUICK, "--dim", 2, "--out", MODEL)
    whole, expected = MODEL.read_bytes(), cli.predict(MODEL, ROWS)
    for place in range(0, len(whole), 23):
        write(MODEL, whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        with pytest.raises(ValueError, match=r"damaged|format version"):
            fastfm.load(MODEL)
    for content in b"", whole[:-1], whole[:100], whole + b"\0", ROWS.read_bytes():
        assert "m is damaged" in cli.refusal("predict", write(MODEL, content), ROWS)
    assert cli.predict(write(MODEL, whole), ROWS) == expected


def test_other_files_are_refused(cli):
    cli.train(write(ROWS, clicks()), *QUICK, "--out", MODEL)
    assert "is a checkpoint, not a model" in cli.refusal("predict", "m.checkpoint", ROWS)
    assert "No such file" in cli.refusal("evaluate", "missing", ROWS)
    with safe_open(MODEL, "pt") as file:
        tree = json.loads(file.metadata()["fastfm"]) | {"format_version": 2}
    save_file(load_file(MODEL), "newer", {"fastfm": json.dumps(tree)})
    assert "format version 2, and this fastfm reads up to 1" in cli.refusal(
        "predict", "newer", ROWS
    )
    save_file(load_file(MODEL), "foreign")
    assert "no fastfm model" in cli.refusal("predict", "foreign", ROWS)


def test_a_failed_run_leaves_the_model_as_it_was(cli, monkeypatch):
    cli.train(write(ROWS, clicks()), *QUICK, "--out", MODEL)
    MODEL.chmod(0o640)
    before, files = MODEL.read_bytes(), set(os.listdir())
    assert "diverged" in cli.refusal("train", ROWS, *QUICK, "--lr", 1e30, "--out", MODEL)

    save = storage.save_file

    def fill_the_disk(arrays, path, metadata):
        save(arrays, path, metadata)
        if '"kind": "model"' in metadata["fastfm"]:
            raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(storage, "save_file", fill_the_disk)
        assert "No space" in cli.refusal("train", ROWS, *QUICK, "--seed", 1, "--out", MODEL)
    assert (MODEL.read_bytes(), set(os.listdir())) == (before, files)
    cli.train(ROWS, *QUICK, "--seed", 1, "--out", MODEL)
    assert MODEL.read_bytes() != before
    assert MODEL.stat().st_mode & 0o777 == 0o640


def test_a_run_broken_in_every_epoch_ends_as_an_unbroken_one(cli, monkeypatch):
    """Noise makes it stop early, so that it has both rounds, and best epochs that are not last."""
    noise = [row | {"click": row["id"] * 7919 % 11 % 2} for row in clicks(200)]
    options = "train", write(ROWS, noise), "--device", "cpu", "--batch-size", 32, "--out", MODEL
    report = cli.run(*options).splitlines()[:2]
    assert "second round" in cli.log
    unbroken, epochs, judge = MODEL.read_bytes(), cli.log.count("train loss"), loop.evaluate
    MODEL.unlink()

    for epoch in range(1, epochs + 1):
        calls = iter([judge])

        def evaluate(*arguments, calls=calls):
            for call in calls:
                return call(*arguments)
            raise KeyboardInterrupt

        monkeypatch.setattr(loop, "evaluate", evaluate)
        out = cli.run(*options, "--resume", status=0 if epoch == epochs else 130)
    assert out.splitlines()[:2] == report
    assert MODEL.read_bytes() == unbroken
    assert not Path("m.checkpoint").exists()


def test_resume_may_raise_the_epochs_and_change_nothing_else(cli):
    cli.train(write(ROWS, clicks()), "--epochs", 4, "--out", "whole")
    cli.train(ROWS, "--epochs", 2, "--out", MODEL)
    again = "train", ROWS, "--device", "cpu", "--out", MODEL, "--resume"
    assert "another lr" in cli.refusal(*again, "--lr", 0.5)
    assert "another data or columns" in cli.refusal(*again, "--ignore", "price")
    assert "past epoch 1" in cli.refusal(*again, "--epochs", 1)
    cli.run(*again, "--epochs", 4)
    assert cli.log.count("train loss") == 2
    assert MODEL.read_bytes() == Path("whole").read_bytes()


@pytest.mark.parametrize("model", ["fm", "nfm", "fifm"])
def test_init_gives_new_ids_rows_and_keeps_what_it_knew(cli, model):
    old, new = write(ROWS, clicks(1500)), write(Path("new.csv"), clicks(1500, 1, range(8, 12)))
    cli.train(old, "--model", model, "--epochs", 4, "--out", MODEL)
    before = cli.predict(MODEL, new)
    assert cli.evaluate(MODEL, new)["auc"] < 0.7

    if model == "fm":
        cli.train(new, "--init", MODEL, "--epochs", 1, "--lr", 1e-12, "--out", "unmoved")
        assert cli.predict("unmoved", new) == pytest.approx(before, abs=1e-6)
    cli.train(new, "--init", MODEL, "--epochs", 4, "--out", MODEL)
    assert "new values get rows of their own" in cli.log
    assert cli.evaluate(MODEL, new)["auc"] > 0.95
    assert cli.evaluate(MODEL, old)["auc"] > 0.9


def test_init_keeps_the_model_unless_an_epoch_beats_it(cli):
    cli.train(rows := write(ROWS, clicks(1000)), *QUICK, "--out", MODEL)
    before = cli.predict(MODEL, rows)
    wrong = write(Path("wrong"), [row | {"click": 1 - row["click"]} for row in clicks(1000)])
    result = cli.train(wrong, "--valid", rows, "--init", MODEL, "--out", "new", "--epochs", 2)
    assert "keeping epoch 0" in cli.log
    assert cli.predict("new", rows) == before
    assert result["valid"] == cli.evaluate(MODEL, rows)

    cli.train(rows, *QUICK, "--lr", 0.02, "--out", MODEL)
    again = "train", wrong, "--valid", rows, "--init", MODEL, "--out", "new", "--resume"
    assert "is from a run with another" in cli.refusal(*again, "--device", "cpu")


def test_init_takes_the_same_options_and_no_others(cli):
    options = write(ROWS, clicks()), *QUICK, "--ignore", "price", "--categorical", "site"
    cli.train(*options, "--out", MODEL)
    cli.train(*options, "--init", MODEL)
    for other in ["--model=lr", "--dim=3", "--ignore=user", "--hash=9", "--positive=0"]:
        assert "the model" in cli.refusal("train", ROWS, "--init", MODEL, other)


def test_the_cache_is_reused_until_the_file_or_the_columns_change(cli, monkeypatch):
    calls = []
    monkeypatch.setattr(job, "prepare", lambda *x: calls.append(x) or dataset.prepare(*x))
    options = write(ROWS, clicks()), *QUICK, "--cache", "cache", "--weight", "site"
    first = cli.train(*options, "--out", "first")["test"]
    assert cli.train(*options, "--out", "second")["test"] == first
    assert Path("first").read_bytes() == Path("second").read_bytes()
    cli.train(*options, "--lr", 0.1)
    assert len(calls) == 1
    next(Path("cache").glob("*/training.ids")).write_bytes(b"")
    assert "is damaged; delete it" in cli.refusal("train", *options)
    cli.train(*options, "--ignore", "price")
    write(ROWS, clicks(seed=1))
    assert cli.train(*options)["test"] != first
    assert len(calls) == len(os.listdir("cache")) == 3


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_samples_are_mapped_from_the_disk(tmp_path):
    paths = job.Paths(write(tmp_path / "rows", clicks()))
    ids = job.load_dataset(paths, dataset.Plan(), job.RECIPES["fm"], None).parts["training"].ids
    maps = Path("/proc/self/maps").read_text().splitlines()
    assert [x.split()[1] for x in maps if x.startswith(f"{ids.data_ptr():x}-")] == ["r--s"]
