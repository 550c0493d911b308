"""Small layers and models of the real peer libraries, each with a batch for it."""

from importlib.util import find_spec

import pytest
import torch
from peer_steps.imports import import_peer
from torch import nn

SIZES, DIM, BATCH = [3, 5, 2, 4], 4, 6


def peer(name):
    if not find_spec(package := name.partition(".")[0]):
        pytest.skip(f"needs {package}, which `make test` installs")
    return import_peer(name)


def randomised(module):
    """The peers' own weights start too small to tell a wrong result from a right one."""
    for parameter in module.parameters():
        if parameter.is_floating_point():
            nn.init.normal_(parameter, std=0.4)
    for norm in module.modules():
        if isinstance(norm, nn.BatchNorm1d):
            norm.running_mean.normal_(std=0.3), norm.running_var.uniform_(0.5, 2)
    return module


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=2e-5)


def field_ids(batch=BATCH):
    return torch.stack([torch.randint(size, (batch,)) for size in SIZES], 1)


def torchfm_model(name, dropout=0.0):
    module, kind, options = {
        "fm": ("fm", "FactorizationMachineModel", []),
        "nfm": ("nfm", "NeuralFactorizationMachineModel", [(5, 3), (dropout, dropout)]),
        "deepfm": ("dfm", "DeepFactorizationMachineModel", [(5, 3), dropout]),
        "afm": ("afm", "AttentionalFactorizationMachineModel", [3, (0, dropout)]),
        "widedeep": ("wd", "WideAndDeepModel", [(5,), dropout]),
        "dcn": ("dcn", "DeepCrossNetworkModel", [2, (5, 3), dropout]),
        "ffm": ("ffm", "FieldAwareFactorizationMachineModel", []),
        "pnn": ("pnn", "ProductNeuralNetworkModel", [(5, 3), dropout]),
    }[name]
    return randomised(getattr(peer(f"torchfm.model.{module}"), kind)(SIZES, DIM, *options))


def deepctr_columns(has):
    inputs = peer("deepctr_torch").inputs

    def sparse(name, size, **options):
        return inputs.SparseFeat(name, size, DIM, **options)

    columns = [sparse(f"c{i}", size) for i, size in enumerate(SIZES)]
    if "dense" in has:
        columns = [inputs.DenseFeat("price", 2), *columns, inputs.DenseFeat("age", 1)]
    for combiner in {"mean", "sum", "max"} & set(has):
        columns.insert(1, inputs.VarLenSparseFeat(sparse(combiner, 6), 3, combiner))
    if "history" in has:
        shared = sparse("history", SIZES[1], embedding_name="c1")
        columns.append(inputs.VarLenSparseFeat(shared, 3, "mean", length_name="seen"))
    return columns


def deepctr_model(name, has=(), linear=None, deep=None, **options):
    """`linear` and `deep` may each change the list of columns."""
    columns = deepctr_columns(has)
    if name == "AFM":
        deep = deep or (lambda columns: [c for c in columns if not hasattr(c, "dimension")])
    else:
        options = {"dnn_hidden_units": (5, 3), **options}
    lists = ((change or list)(columns) for change in (linear, deep))
    return randomised(getattr(peer("deepctr_torch").models, name)(*lists, **options))


def deepctr_batch(model, batch=BATCH):
    """Columns by name, as `fit` takes them. Some lengths pass the end of their list."""
    sizes = {f"c{i}": size for i, size in enumerate(SIZES)} | {"history": SIZES[1]}
    columns = {}
    for name, (start, end) in model.feature_index.items():
        shape = (batch,) if end - start == 1 else (batch, end - start)
        is_dense = name in ("price", "age")
        columns[name] = torch.randn(shape) if is_dense else torch.randint(sizes.get(name, 6), shape)
        if name in ("mean", "sum", "seen"):
            columns[name][0] = 0
    return {name: column.numpy() for name, column in columns.items()}


def as_matrix(columns):
    return torch.column_stack([torch.from_numpy(c).float() for c in columns.values()])


def fit_deepctr(model, optimizer="adam"):
    torch.manual_seed(1)
    batch = deepctr_batch(model, 300)
    model.compile(optimizer, "binary_crossentropy")
    return model.fit(batch, (batch["c1"] % 2).astype("float32"), epochs=3).history["loss"]


def fuxictr_model(folder, **options):
    """FuxiCTR ships layers and a training loop, from which users build their models."""
    layers, features = peer("fuxictr.pytorch.layers"), peer("fuxictr.features")
    feature_map = features.FeatureMap("tiny", str(folder))
    for i, size in enumerate(SIZES):
        feature_map.features[f"c{i}"] = {"type": "categorical", "vocab_size": size, "source": ""}
    feature_map.labels, feature_map.num_fields = ["label"], len(SIZES)

    class Model(peer("fuxictr.pytorch.models").BaseModel):
        def __init__(self):
            settings = {"verbose": 0, "model_root": str(folder), "metrics": ["AUC"]}
            super().__init__(feature_map, **settings, **options)
            self.embedding = layers.FeatureEmbedding(feature_map, DIM)
            self.reweight = layers.SqueezeExcitation(len(SIZES), 1)
            self.fm = layers.FactorizationMachine(feature_map)
            self.compile("adam", "binary_crossentropy", 0.01)

        def forward(self, inputs):
            x = self.get_inputs(inputs)
            return {"y_pred": self.output_activation(self.fm(x, self.reweight(self.embedding(x))))}

    (folder / "tiny").mkdir(exist_ok=True)
    return randomised(Model())


def _fields():
    return (torch.randn(BATCH, len(SIZES), DIM, requires_grad=True),)


def _layer(module, kind, *arguments, inputs=_fields, **options):
    return lambda: (randomised(getattr(peer(module), kind)(*arguments, **options)), inputs())


def _bag(**options):
    last = [9] * options.get("include_last_offset", False)
    weights = [torch.linspace(-1, 1, 9).requires_grad_()] * (options.get("mode") == "sum")
    return lambda: (
        nn.EmbeddingBag(7, DIM, **options),
        (torch.randint(7, (9,)), torch.tensor([0, 4, 4, *last]), *weights),
    )


def _deepctr(name, **options):
    def make():
        model = deepctr_model(name, ("dense", "mean"), **options)
        return model, (as_matrix(deepctr_batch(model)),)

    return make


DEEPCTR, TORCHFM, FUXICTR = "deepctr_torch.layers", "torchfm.layer", "fuxictr.pytorch.layers"
# Each makes a module and its inputs. Beside it stands a kernel that the patched module must run.
PATCHED = {
    "deepctr-fm": (_layer(DEEPCTR, "FM"), "bi_interaction"),
    "deepctr-bi": (_layer(DEEPCTR, "BiInteractionPooling"), "bi_interaction"),
    "deepctr-senet": (_layer(DEEPCTR, "SENETLayer", 4, 1), "gate"),
    "deepctr-interacting": (_layer(DEEPCTR, "InteractingLayer", DIM), "field_attention"),
    "deepctr-scaled": (_layer(DEEPCTR, "InteractingLayer", DIM, 1, False, True), "field_attention"),
    "deepctr-afm": (
        _layer(
            DEEPCTR,
            "AFMLayer",
            DIM,
            inputs=lambda: ([torch.randn(BATCH, 1, DIM, requires_grad=True) for _ in SIZES],),
        ),
        "pair_attention",
    ),
    "deepctr-NFM": (_deepctr("NFM"), "bi_interaction"),
    "deepctr-AFM": (_deepctr("AFM"), "pair_attention"),
    "deepctr-DIFM": (_deepctr("DIFM"), "field_attention"),
    "deepctr-AutoInt": (_deepctr("AutoInt"), "field_attention"),
    "deepctr-FiBiNET": (_deepctr("FiBiNET", reduction_ratio=1), "gate"),
    "torchfm-fm": (_layer(TORCHFM, "FactorizationMachine"), "bi_interaction"),
    "torchfm-bi": (_layer(TORCHFM, "FactorizationMachine", False), "bi_interaction"),
    "torchfm-embedding": (
        _layer(TORCHFM, "FeaturesEmbedding", SIZES, DIM, inputs=lambda: (field_ids(),)),
        "lookup",
    ),
    "torchfm-linear": (
        _layer(TORCHFM, "FeaturesLinear", SIZES, 2, inputs=lambda: (field_ids().int(),)),
        "lookup",
    ),
    **{
        f"torchfm-{name.upper()}": (
            lambda name=name: (torchfm_model(name), (field_ids(),)),
            "lookup",
        )
        for name in ("fm", "nfm", "deepfm", "widedeep")
    },
    "torchfm-AFM": (lambda: (torchfm_model("afm"), (field_ids(),)), "pair_attention"),
    "torchfm-FFM": (lambda: (torchfm_model("ffm"), (field_ids(),)), ("lookup", "field_aware")),
    "fuxictr-sum": (_layer(FUXICTR, "InnerProductInteraction", 4), "bi_interaction"),
    "fuxictr-bi": (
        _layer(FUXICTR, "InnerProductInteraction", 4, "bi_interaction"),
        "bi_interaction",
    ),
    "fuxictr-se": (_layer(FUXICTR, "SqueezeExcitation", 4, 1), "gate"),
    "bag-mean": (_bag(padding_idx=2), "lookup"),
    "bag-sum": (_bag(mode="sum", include_last_offset=True, sparse=True), "lookup"),
}
