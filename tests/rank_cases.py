"""Runs a function in real processes, which talk over the loopback interface."""

import multiprocessing
import os
import subprocess
import sys
import traceback
from datetime import timedelta
from tempfile import TemporaryDirectory

import torch
from torch import distributed as dist

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if os.uname().sysname == "Darwin" else "lo"}
# A fresh server, since this process may have threads or a GPU. Its children start at once.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["fastfm", "torch._dynamo", "torch.distributed.checkpoint"])


def _rank(folder, rank, size, backend, timeout, function, arguments):
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    options = {"rank": rank, "world_size": size, "timeout": timedelta(seconds=timeout)}
    dist.init_process_group(backend, f"file://{folder}/store", **options)
    try:
        result = function(*arguments)
    except Exception:
        result = RuntimeError(traceback.format_exc())
    torch.save(result, f"{folder}/{rank}")
    os._exit(0)


def on_ranks(size, function, *arguments, backend="gloo", timeout=60):
    """Each rank's result, or "killed" if it gave none."""
    with TemporaryDirectory() as folder:
        ranks = [
            _context.Process(
                target=_rank,
                args=(folder, i, size, backend, timeout, function, arguments),
                daemon=True,
            )
            for i in range(size)
        ]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(120)
        hung = [process for process in ranks if process.is_alive()]
        for process in hung:
            process.kill()
        assert not hung
        paths = [f"{folder}/{rank}" for rank in range(size)]
        results = [
            torch.load(p, weights_only=False) if os.path.exists(p) else "killed" for p in paths
        ]
    errors = [str(result) for result in results if isinstance(result, RuntimeError)]
    assert not errors, "\n".join(errors)
    return results


def under_torchrun(size, *arguments):
    launch = f"--nproc-per-node={size}", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
    command = sys.executable, "-m", "torch.distributed.run", *launch, "--local-addr=127.0.0.1"
    options = {"env": {**os.environ, **LOOPBACK, "OMP_NUM_THREADS": "1"}, "timeout": 300}
    return subprocess.run(
        [*command, *map(str, arguments)], capture_output=True, text=True, **options
    )
