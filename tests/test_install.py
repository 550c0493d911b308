"""Each way to install gives a package that trains, outside the checkout: make check-install."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def python(*arguments, **options):
    return subprocess.check_output([sys.executable, *map(str, arguments)], text=True, **options)


def wheel_from_sdist(folder):
    python("-m", "build", "--outdir", folder, ROOT)
    return next(folder.glob("*.whl"))


@pytest.mark.install
@pytest.mark.parametrize(
    "source",
    [lambda _: ROOT, wheel_from_sdist, lambda _: f"git+{ROOT.as_uri()}"],
    ids=["folder", "wheel", "git"],
)
def test_installed_package_trains(tmp_path, source):
    site = tmp_path / "site"
    python("-m", "pip", "install", "--no-deps", "--target", site, source(tmp_path / "dist"))
    outside = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}
    where = python("-c", "import fastfm; print(fastfm.ops.cpu.kernels.__file__)", **outside)
    assert Path(where).is_relative_to(site)
    result = python(site / "bin" / "fastfm", "train", "--epochs", 3, "--json", **outside)
    assert json.loads(result)["test"]["auc"] > 0.75
