"""Every model exports to standard ONNX ops, which onnxruntime runs with the same results."""

import pytest
import torch
from model_cases import SIZES, WITH_MLP, build, field_bags, field_ids

from fastfm.models import FIELD_MODELS, MODELS

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")


def one_id_to_a_field(batch):
    return {
        "ids": field_ids(batch),
        "values": torch.randn(batch, 3),
        "dense": torch.randn(batch, 2),
    }


def bags(batch):
    return dict(zip(["ids", "values", "offsets"], field_bags(batch), strict=True))


def exported(model, inputs, folder):
    free = {name: {0: torch.export.Dim.DYNAMIC} for name in inputs}
    program = torch.onnx.export(model.eval(), kwargs=inputs, dynamic_shapes=free, verbose=False)
    assert {node.domain for node in program.model_proto.graph.node} == {""}
    program.save(folder / "model.onnx")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(folder / "model.onnx", options)
    return lambda inputs: torch.from_numpy(
        session.run(None, {k: v.numpy() for k, v in inputs.items()})[0]
    )


def assert_same_at_any_batch_size(run, model, make_inputs):
    for batch in 1, 2, 40:
        inputs = make_inputs(batch)
        torch.testing.assert_close(run(inputs), model(**inputs), rtol=1e-4, atol=1e-5)


def assert_refused(run, inputs, name, place, bad):
    changed = inputs[name].clone()
    changed[place] = bad
    with pytest.raises(Exception, match="out of data bounds"):
        run(inputs | {name: changed})


@pytest.mark.parametrize("name", MODELS)
def test_one_id_to_a_field(tmp_path, name):
    options = {"dense_dim": 2, "batch_norm": True, "dropout": 0.5} if name in WITH_MLP else {}
    model = build(name, sparse=True, linear_dense_dim=2, **options)
    run = exported(model, one_id_to_a_field(5), tmp_path)
    assert_same_at_any_batch_size(run, model, one_id_to_a_field)
    for bad in -1, SIZES[0]:
        assert_refused(run, one_id_to_a_field(2), "ids", (1, 0), bad)


@pytest.mark.parametrize(
    ("name", "features"),
    [
        *((name, SIZES) for name in MODELS),
        *((name, 8) for name in MODELS if name not in FIELD_MODELS),
    ],
    ids=str,
)
def test_bags(tmp_path, name, features):
    model = build(name, features)
    run = exported(model, bags(5), tmp_path)
    assert_same_at_any_batch_size(run, model, bags)
    assert_refused(run, bags(9), "ids", 0, -1)
    assert_refused(run, bags(9), "offsets", -1, 1)
