"""Times FM and NFM as a service calls them: on one sample, and on one user's candidates.

python benchmarks/serving.py [--csv FILE]        needs onnxruntime and onnxscript
"""

from collections.abc import Iterator
from functools import partial

import onnxruntime
import torch
from peer_steps.common import CPU, each_batch
from rows import Row, timed_row, write_rows

from fastfm.bench import stock
from fastfm.bench.cases import BATCHES
from fastfm.bench.workloads import workload_named
from fastfm.models import MODELS, Model

# The workload, and how many of its last fields describe the candidate.
SHAPES = [("criteo", 8), ("frappe", 2)]
CANDIDATES = 100, 1000, 10_000


def onnx_session(model: Model, ids: torch.Tensor) -> onnxruntime.InferenceSession:
    free = {"ids": {0: torch.export.Dim.DYNAMIC}}
    graph = torch.onnx.export(model, (ids,), dynamic_shapes=free, verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads spin while it runs, as by default, but would then take the cores from our turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(graph.model_proto.SerializeToString(), options)


@torch.no_grad()
def rows(name: str, shape: str, item_fields: int) -> Iterator[Row]:
    workload = workload_named(shape)
    fields = len(workload.field_sizes)
    model = MODELS[name](workload.rows, workload.dim, num_fields=fields).eval()
    session = onnx_session(model, workload.batch(2, 0)[0])
    eager = partial(stock.logits, model, sparse=False)
    row = partial(timed_row, CPU, name.upper(), shape)

    def onnx(ids: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(session.run(None, {"ids": ids.numpy()})[0])

    samples = [workload.batch(1, seed)[:2] for seed in range(BATCHES)]
    torch.testing.assert_close(model(*samples[0]), eager(*samples[0]))
    yield row("one sample", "eager", each_batch(model, samples), each_batch(eager, samples))
    samples = [sample[:1] for sample in samples]
    yield row("one sample", "onnxruntime", each_batch(model, samples), each_batch(onnx, samples))

    for count in CANDIDATES:
        split, whole = [], []
        for seed in range(BATCHES):
            ids = workload.batch(count, seed)[0]
            ids[:, :-item_fields] = ids[0, :-item_fields].clone()
            split.append((ids[0, :-item_fields], ids[:, -item_fields:].contiguous()))
            whole.append((ids,))
        torch.testing.assert_close(model.score(*split[0]), onnx(*whole[0]))
        job, ours = f"`score`, {count:,} candidates", each_batch(model.score, split)
        yield row(job, "onnxruntime", ours, each_batch(onnx, whole))
        if count == 1000:
            yield row(job, "our forward", ours, each_batch(model, whole))


if __name__ == "__main__":
    write_rows(__doc__, (r for n in ("nfm", "fm") for shape in SHAPES for r in rows(n, *shape)))
