"""Compiles the kernels for one GPU architecture, with no GPU, and prints a report as JSON.

    PYTHONPATH=tests python tests/ops/compile_for_gpu.py ARCHITECTURE DRAWS

The real launchers run, so Triton sees the arguments that it would see on that GPU. Its compiler
can fail on one combination of shape, dtype and options alone, so beside the op cases this draws
DRAWS of them at random. After changing a kernel, run it once with a thousand.
"""

import json
import random
import re
import sys
from functools import partial
from types import SimpleNamespace

import torch
import triton
from op_cases import CASES, DTYPES, cases, leaves, random_case
from triton.backends.compiler import GPUTarget

from fastfm import optim
from fastfm.ops import attention, gate, interaction, lookup


def main(architecture, draws):
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        )
    )
    kernels, tallest_grid = {}, 0

    def compile_only(function, grid):
        def launch(**arguments):
            nonlocal tallest_grid
            tallest_grid = max([tallest_grid, *grid[1:]])
            kernel = function.warmup(grid=grid, **arguments)
            kernels[kernel.hash] = kernel
            # Nothing ran, and torch may go on to read these as indices.
            if arguments.get("rows") is not None:
                arguments["rows"].zero_()

        return launch

    triton.JITFunction.__getitem__ = compile_only
    for op in attention, gate, interaction, lookup, optim.gradients:
        op.choose_backend = lambda tensor, past_limit=None: "reference" if past_limit else "triton"

    def run(case, shape, dtype):
        arguments = case.arguments(shape, dtype)
        if "x" in arguments and shape[2] % 2:
            arguments["x"] = arguments["x"].detach().to(rng.choice(DTYPES)).requires_grad_()
        if "values" in arguments:
            arguments["values"].requires_grad_(shape[2] % 2 == 0)
        with torch.no_grad():
            case(arguments)
        results = case(arguments)
        torch.autograd.grad(results, leaves(arguments), results)

    def update(entries, dim, dtype, sparse, kind=optim.Adam, **options):
        weight = torch.zeros(5, dim, dtype=dtype, requires_grad=True)
        rows = torch.nn.functional.embedding(torch.zeros(entries).long(), weight, sparse=sparse)
        rows.sum().backward()
        kind([weight], **options).step()

    rng = random.Random(architecture)
    for case in (random_case(rng) for _ in range(draws)):
        fields = rng.choice([1, 2, 3, 10, 39, 128, 200])
        dim = rng.choice([1, 2, 3, 8, 10, 16, 17, 40, 64, 130, 256])
        run(case, (3, fields, dim), rng.choice(DTYPES[:2] if case.sparse else DTYPES))
        if rng.random() < 0.5:
            kind = rng.choice(
                [optim.SGD, optim.Adagrad, partial(optim.Adagrad, rowwise=True), optim.Adam]
            )
            limit = rng.choice([None, 1.0])
            update(3, dim, rng.choice(DTYPES), rng.random() < 0.7, kind, max_grad_norm=limit)
    update(3, 16, torch.float32, True)
    for case in CASES:
        run(case, (3, 39, 16), torch.float32)
        if "wide" in case.label:  # the attention tiles that need the most shared memory
            for shape in (3, 128, 64), (3, 16, 64):
                run(case, shape, torch.float32)
    run(cases("pair_attention", "plain")[0], (3, 128, 64), torch.float32)
    before = len(kernels)
    for case in CASES:
        for batch in (1, 16, 4097):
            run(case, (batch, 39, 16), torch.float32)
    for entries in (1, 16, 4097):
        update(entries, 16, torch.float32, True)

    report = {
        "kernels": [
            {
                "name": kernel.name,
                "has_binary": len(kernel.asm["cubin"]) > 0,
                "asserts": "__assertfail" in kernel.asm["ptx"],
                "fuses_multiply_add": bool(re.search(r"fma\.rn\.f(32|64)", kernel.asm["ptx"])),
                "multiplies_matrices": "tt.dot" in kernel.asm["ttir"],
                "uses_tf32": "tf32" in kernel.asm["ptx"],
                "shared_bytes": kernel.metadata.shared,
            }
            for kernel in kernels.values()
        ],
        "compiled_for_new_batch_sizes": len(kernels) - before,
        "tallest_grid": tallest_grid,
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
