"""What can be shown about the Triton kernels without a GPU, beyond their results."""

import json
import os
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

import fastfm

triton = pytest.importorskip("triton")
HERE = Path(__file__).parent


@pytest.mark.parametrize("architecture", [80, 90])
def test_every_kernel_compiles(architecture):
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    environment["PYTHONPATH"] = os.pathsep.join(map(str, [HERE.parent, *sys.path]))
    command = [sys.executable, HERE / "compile_for_gpu.py", str(architecture), "8"]
    report = json.loads(subprocess.check_output(command, env=environment))

    sources = "".join(p.read_text() for p in Path(fastfm.__file__).parent.rglob("triton*.py"))
    assert {k["name"] for k in report["kernels"]} == set(re.findall(r"def (\w+_kernel)\(", sources))
    for kernel in report["kernels"]:
        assert kernel["has_binary"]
        checking = "lookup_forward_kernel", "field_aware_forward_kernel", "claim_rows_kernel"
        assert kernel["asserts"] == (kernel["name"] in checking)
        # Products of matrices, and Adam's exp and log, may fuse; pair sums must not.
        may_fuse = kernel["multiplies_matrices"] or kernel["name"] == "update_kernel"
        assert may_fuse or not kernel["fuses_multiply_add"]
        assert not kernel["uses_tf32"]
        assert kernel["shared_bytes"] <= 99 * 1024  # all that a consumer GPU has
    assert report["compiled_for_new_batch_sizes"] == 0
    # Only a grid's first axis may pass 65,535, so the batch must be on that one.
    assert report["tallest_grid"] <= 256 / 16


@pytest.mark.skipif(torch.cuda.is_available(), reason="test_cuda.py trips the real assert")
@pytest.mark.parametrize(
    ("ids", "offsets", "starts", "sound"),
    [
        ([[0, 6]], None, None, True),
        ([[0, 7]], None, None, False),
        ([[-1, 0]], None, None, False),
        ([[2**40, 0]], None, None, False),
        ([[2, 3]], None, [0, 3, 7], True),
        ([[3, 0]], None, [0, 3, 7], False),
        ([[0, -1]], None, [0, 3, 7], False),
        ([[0, 2**63 - 1]], None, [0, 3, 7], False),
        ([[0, 5]], None, [0, 3, 9], False),
        ([0, 1, 2], [0, 0, 3, 3], None, True),
        ([0, 1, 2], [1, 3], None, False),
        ([0, 1, 2], [0, 2], None, False),
        ([0, 1, 2], [0, 2**40], None, False),
        ([0, 1, 2], [0, 2, 1, 3], None, False),
    ],
)
def test_the_kernels_own_assert(monkeypatch, ids, offsets, starts, sound):
    """The interpreter skips device_assert and the host checks instead, so this undoes both."""
    verdicts = []
    monkeypatch.setattr(fastfm.reference, "table_rows", lambda *arguments: None)
    monkeypatch.setattr(
        triton.language, "device_assert", lambda holds, _: verdicts.append(holds.handle.data.all())
    )
    ids, offsets, starts = (None if x is None else torch.tensor(x) for x in (ids, offsets, starts))
    weight = torch.ones(7, 2, requires_grad=True)
    lookups = [partial(fastfm.ops.lookup_bi_interaction, offsets=offsets)]
    for lookup in lookups + [fastfm.ops.field_aware_fm] * (offsets is None):
        verdicts.clear()
        with fastfm.use_backend("triton"):
            pairs, _ = lookup(ids, weight, field_starts=starts)
        pairs.sum().backward()  # It must stay within its tensors too.
        assert verdicts
        assert all(verdicts) == sound
