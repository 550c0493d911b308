"""fastfm.patch, against the real packages."""

import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from peer_cases import (
    FUXICTR,
    PATCHED,
    SIZES,
    TORCHFM,
    assert_same,
    deepctr_model,
    field_ids,
    fit_deepctr,
    fuxictr_model,
    peer,
    torchfm_model,
)
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils._pytree import tree_leaves, tree_map_only

import fastfm

each_case = pytest.mark.parametrize("case", PATCHED)


def original_and_patched(case, device="cpu"):
    original, inputs = PATCHED[case][0]()
    inputs = tree_map_only(
        torch.Tensor, lambda x: x.detach().to(device).requires_grad_(x.requires_grad), inputs
    )
    patched = copy.deepcopy(original.to(device))
    assert fastfm.patch(patched)
    return original, patched, inputs


def results(module, inputs):
    """The output, then all gradients."""
    output = module(*inputs)
    leaves = [x for x in (*tree_leaves(inputs), *module.parameters()) if x.requires_grad]
    upstream = torch.linspace(-1, 2, output.numel()).view(output.shape).to(output)
    gradients = torch.autograd.grad(output, leaves, upstream)
    return [output, *(gradient.to_dense() for gradient in gradients)]


@each_case
@pytest.mark.parametrize("training", [False, True])
def test_same_outputs_and_gradients(fused, case, training):
    original, patched, inputs = original_and_patched(case, fused.device)
    assert_same(results(patched.train(training), inputs), results(original.train(training), inputs))
    ran = [name for name in fused.launches if name.startswith(PATCHED[case][1])]
    assert len(ran) >= 2  # forward and backward
    with torch.no_grad():
        assert_same(patched(*inputs), original(*inputs))
    assert_same(patched.state_dict(), original.state_dict())


@each_case
def test_keeps_parameters_keys_mode_and_hooks(case):
    module, inputs = PATCHED[case][0]()
    kind, parameters, state = type(module), [*module.parameters()], module.state_dict()
    calls = []
    module.eval().register_forward_hook(lambda *_: calls.append("hook"))
    names = fastfm.patch(module)
    module(*inputs)
    assert calls == ["hook"]
    assert isinstance(module, kind)
    assert not any(child.training for child in module.modules())
    assert [*map(id, module.parameters())] == [*map(id, parameters)]
    assert list(module.state_dict()) == list(state)
    module.load_state_dict(state)
    PATCHED[case][0]()[0].load_state_dict(module.state_dict())

    assert names == [n for n, m in module.named_modules() if type(m).__name__.startswith("Fused")]
    assert fastfm.patch(module) == []


@each_case
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_are_patched_and_apart(cpp, case, clone):
    _, patched, inputs = original_and_patched(case)
    expected = patched.eval()(*inputs)
    twin = clone(patched)
    for parameter in patched.parameters():
        parameter.detach().zero_()
    cpp.launches.clear()
    assert torch.equal(twin(*inputs), expected)
    assert cpp.launches


def test_a_pickle_opens_in_a_new_process(tmp_path):
    _, patched, (ids,) = original_and_patched("torchfm-NFM")
    torch.save((patched.eval(), ids, patched(ids)), tmp_path / "model.pt")
    code = (
        "import torch; model, ids, expected = torch.load('model.pt', weights_only=False);"
        "assert torch.equal(model(ids), expected); print(type(model).__name__)"
    )
    name = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert name.strip() == "FusedNeuralFactorizationMachineModel"


def test_a_replica_uses_its_own_weights():
    """As DataParallel makes them."""
    original, patched, (x,) = original_and_patched("deepctr-interacting")
    replica = patched._replicate_for_data_parallel()
    for name, parameter in patched.named_parameters():
        setattr(replica, name, 2 * parameter)
    for parameter in original.parameters():
        parameter.detach().mul_(2)
    assert_same(replica(x), original(x))


@pytest.mark.parametrize("name", ["fm", "nfm", "deepfm"])
def test_torchfms_lookup_and_interaction_are_one_kernel(cpp, name):
    model = torchfm_model(name)
    assert fastfm.patch(model)[0] == ""
    with torch.no_grad():
        model(field_ids())
    others = {"fm": [], "nfm": ["perceptron_forward"] * 3, "deepfm": ["lookup_forward"]}[name]
    assert cpp.launches == ["lookup_forward", *others]


@pytest.mark.parametrize(
    "case", ["torchfm-NFM", "torchfm-AFM", "torchfm-FFM", "deepctr-senet", "deepctr-AFM"]
)
@pytest.mark.parametrize("hooked_first", [False, True])
def test_a_hook_on_any_child_still_acts(case, hooked_first):
    for name, _ in PATCHED[case][0]()[0].named_modules():
        original, inputs = PATCHED[case][0]()
        patched = copy.deepcopy(original)
        if not hooked_first:
            fastfm.patch(patched)
        for module in original, patched:
            module.get_submodule(name).register_forward_hook(lambda _, __, output: output * 1.5)
        fastfm.patch(patched)
        assert_same(results(patched, inputs), results(original, inputs))


@pytest.mark.parametrize(
    "change", [lambda m: prune.l1_unstructured(m, "weight", 0.5), parametrizations.weight_norm]
)
def test_a_table_whose_weight_is_computed(change):
    original, patched, inputs = original_and_patched("torchfm-FM")
    for model in original, patched:
        change(model.embedding.embedding)
        for parameter in model.parameters():
            parameter.detach().add_(0.1)
    assert_same(results(patched, inputs), results(original, inputs))


@pytest.mark.parametrize("offsets", [[0, 4, 9, 11], [0, 0, 2, 1]])
@pytest.mark.parametrize("children", [["linear"], ["linear", "embedding"]])
def test_offsets_that_change_later(offsets, children):
    original, patched, (ids,) = original_and_patched("torchfm-FM")
    for model in original, patched:
        for child in children:
            model.get_submodule(child).offsets = np.array(offsets)
    assert_same(results(patched, [ids % 2]), results(original, [ids % 2]))


def test_ids_may_be_refilled_before_the_backward():
    original, patched, (ids,) = original_and_patched("torchfm-FM")
    losses = [model(ids).sum() for model in (original, patched)]
    ids.zero_()
    sum(losses).backward()
    assert_same(*([p.grad for p in model.parameters()] for model in (original, patched)))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f, x: torch.func.vmap(f)(torch.stack([x, 2 * x])),
        lambda f, x: torch.func.grad(lambda x: f(x).sum())(x),
        lambda f, x: torch.func.jvp(f, (x,), (x,)),
        lambda f, x: torch.fx.symbolic_trace(f)(x),
    ],
)
def test_transforms_run_the_peers_code(transform):
    original, patched, (x,) = original_and_patched("fuxictr-se")
    assert_same(transform(patched, x), transform(original, x))


def test_fx_traces_a_model_with_bags():
    model, ids = nn.Sequential(nn.EmbeddingBag(5, 2)), torch.randint(5, (3, 2))
    assert fastfm.patch(model) == ["0"]
    assert torch.equal(torch.fx.symbolic_trace(model)(ids), model(ids))


def test_subclasses():
    class Renamed(peer(TORCHFM).FactorizationMachine):
        pass

    class Changed(Renamed):
        def forward(self, x):
            return 2 * super().forward(x)

    wrapped = Renamed()
    wrapped.forward = lambda x: x
    modules = {"renamed": Renamed(), "changed": Changed(), "wrapped": wrapped}
    assert fastfm.patch(nn.ModuleDict(modules)) == ["renamed"]
    assert isinstance(modules["renamed"], Renamed)


@pytest.mark.parametrize(
    "make",
    [
        lambda: peer(FUXICTR).SqueezeExcitation(4, excitation_activation="Sigmoid"),
        lambda: peer(FUXICTR).InnerProductInteraction(4, "inner_product"),
        lambda: peer(TORCHFM).AttentionalFactorizationMachine(4, 3, (0.2, 0)),
        lambda: peer(TORCHFM).FeaturesEmbedding([2, 0, 3], 4),
        lambda: nn.EmbeddingBag(5, 2, mode="max"),
        lambda: nn.EmbeddingBag(5, 2, max_norm=1),
        lambda: nn.EmbeddingBag(5, 2, sparse=True).half(),
        lambda: parametrizations.weight_norm(nn.EmbeddingBag(5, 2)),
        lambda: fastfm.NFM(SIZES),
    ],
)
def test_what_we_do_not_compute_is_left_alone(make):
    assert fastfm.patch(make()) == []


@pytest.mark.parametrize(
    "x", [torch.ones(2, 3, 4, 5), torch.ones(2, 3, 4).long(), torch.ones(2, 3, 0)]
)
def test_other_inputs_run_the_peers_code(x):
    original, patched, _ = original_and_patched("torchfm-fm")
    assert torch.equal(patched(x=x), original(x))


def test_torchfms_afm_drops_out_as_before():
    original, ids = torchfm_model("afm", dropout=0.5).eval(), field_ids()
    patched = copy.deepcopy(original)
    assert "afm" in fastfm.patch(patched)
    outputs = [(torch.manual_seed(1), model(ids))[1] for model in (original, patched)]
    assert_same(*outputs)


@pytest.mark.parametrize("case", ["torchfm-FM", "torchfm-WIDEDEEP", "torchfm-FFM"])
def test_an_id_past_its_field_is_an_error(case):
    _, patched, _ = original_and_patched(case)
    with pytest.raises(IndexError, match="id 3 in field 0"):
        patched(torch.tensor([[3, 0, 0, 0]]))


@pytest.mark.parametrize(
    ("case", "scores"),
    [("deepctr-interacting", "normalized_att_scores"), ("deepctr-afm", "normalized_att_score")],
)
def test_deepctrs_scores_are_right_or_absent(case, scores):
    original, patched, inputs = original_and_patched(case)
    with fastfm.use_backend("reference"):
        assert torch.equal(patched(*inputs), original(*inputs))
    assert torch.equal(getattr(patched, scores), getattr(original, scores))
    patched(*inputs)
    assert not hasattr(patched, scores)


@pytest.mark.parametrize(
    "case", [c for c in PATCHED if c.islower() and c != "bag-sum"] + ["torchfm-NFM"]
)
def test_compiles_whole(cpp, case):
    torch.compiler.reset()
    original, patched, inputs = original_and_patched(case)
    patched.compile(fullgraph=True, backend="aot_eager")
    assert_same(results(patched, inputs), results(original, inputs))


@pytest.mark.parametrize("case", ["torchfm-fm", "deepctr-senet", "bag-mean"])
def test_exports_as_the_peers_own_code(case):
    original, patched, inputs = original_and_patched(case)
    program = torch.export.export(patched, inputs)
    assert "torch.ops.fastfm" not in program.graph_module.code
    assert_same(program.module()(*inputs), original(*inputs))


@pytest.mark.parametrize("name", ["NFM", "DeepFM", "AFM", "IFM", "DIFM", "FiBiNET", "AutoInt"])
def test_trains_in_deepctrs_fit(name):
    original, patched = (deepctr_model(name, ("dense", "mean")) for _ in range(2))
    assert fastfm.patch(patched)
    losses = fit_deepctr(patched)
    assert losses == pytest.approx(fit_deepctr(original), rel=1e-3)
    assert losses[-1] < losses[0]


def test_trains_in_fuxictrs_fit(tmp_path):
    """Its optimiser is made before the patch."""
    ids = field_ids(64)
    batches = [{f"c{i}": column for i, column in enumerate(ids.T)} | {"label": ids[:, 1] % 2}] * 5
    predictions = []
    for patched in False, True:
        torch.manual_seed(0)
        model = fuxictr_model(tmp_path)
        before = model.predict(batches)
        if patched:
            assert fastfm.patch(model) == ["reweight", "fm.fm_layer"]
        model.fit(batches, validation_data=batches)
        predictions.append(model.predict(batches))
    assert predictions[1] == pytest.approx(predictions[0], abs=1e-4)
    assert predictions[1] != pytest.approx(before, abs=1e-3)


def test_imports_no_peer():
    code = "import sys, fastfm; fastfm.patch(fastfm.FM(2), sparse=True); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "fastfm.compat.torchfm" in loaded
    assert not {"torchfm", "deepctr_torch", "fuxictr"} & set(loaded)


@pytest.mark.parametrize("function", [fastfm.patch, fastfm.convert])
def test_needs_a_module(function):
    with pytest.raises(TypeError, match="model must be an nn"):
        function({})
