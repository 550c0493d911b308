"""Compiles every op case for one GPU architecture, with no GPU: python compile_for_gpu.py 90

The real launchers run, so Triton sees the arguments that it would see on that GPU. Prints JSON.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from op_cases import CASES, DTYPES, leaves
from triton.backends.compiler import GPUTarget

from fastfm.ops import interaction, lookup


def main(architecture):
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
    interaction.choose_backend = lookup.choose_backend = lambda tensor: "triton"

    def run(case, shape, dtype):
        arguments = case.arguments(shape, dtype)
        with torch.no_grad():
            case(arguments)
        results = case(arguments)
        torch.autograd.grad(results, leaves(arguments), results)

    for index, case in enumerate(CASES):
        run(case, (3, 39, 16), torch.float32)
        # Each case takes another dtype and an awkward shape, in turn.
        dtype = DTYPES[1] if case.sparse else DTYPES[1 + index % 3]
        run(case, [(3, 2, 1), (3, 5, 130), (3, 1, 10), (3, 70, 40)][index % 4], dtype)
    before = len(kernels)
    for case in CASES:
        for batch in (1, 16, 4097):
            run(case, (batch, 39, 16), torch.float32)

    report = {
        "kernels": [
            {
                "name": kernel.name,
                "has_binary": len(kernel.asm["cubin"]) > 0,
                "asserts": "__assertfail" in kernel.asm["ptx"],
                "fuses_multiply_add": "fma.rn" in kernel.asm["ptx"],
            }
            for kernel in kernels.values()
        ],
        "compiled_for_new_batch_sizes": len(kernels) - before,
        "tallest_grid": tallest_grid,
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]))
