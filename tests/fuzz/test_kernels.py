"""Random calls of every kernel: sound ones match the reference, and others are refused cleanly."""

import numpy as np
import pytest
import torch
from model_cases import WITH_MLP
from op_cases import DTYPES, assert_matches_reference, leaves, oracle_arguments
from optim_cases import RULES, assert_same, give, ours, sparse_gradient, twins
from random_cases import random_call, random_runs, size
from torch import nn

import fastfm
from fastfm import _keys, reference
from fastfm.models import MODELS

EXTREME_INTEGERS = [-1, 0, 1, 2**31 - 1, -(2**31), 2**31, 2**32, 2**62, 2**63 - 1, -(2**63)]
EXTREME_FLOATS = [torch.nan, torch.inf, -torch.inf, 6e4, 1e-40, -0.0]


def assert_sound(case, arguments):
    """Some random sums nearly cancel. Thousands of ids may share a row, and lose more."""
    ids = arguments.get("ids", torch.zeros(0))
    most = max(ids.unique(return_counts=True)[1].tolist(), default=0)
    assert_matches_reference(case, arguments, slack=max(8, most / 100))


@random_runs(150)
def test_ops_match_the_reference(cpp, threads, rng):
    threads(rng.choice([1, 2, 3]))
    assert_sound(*random_call(rng, cpp))


@random_runs(30)
def test_ops_match_the_reference_on_each_back_end(fused, poisoned_memory, rng):
    assert_sound(*random_call(rng, fused))


def spoil(rng, tensor):
    """Changes a few elements in place."""
    for _ in range(rng.randint(1, 3) if tensor.numel() else 0):
        place = tuple(map(rng.randrange, tensor.shape))
        if tensor.is_floating_point():
            tensor.detach()[place] = rng.choice(EXTREME_FLOATS)
        else:
            near = int(tensor[place]) + rng.choice([-2, -1, 1, 2])
            limits, chosen = torch.iinfo(tensor.dtype), rng.choice([near, *EXTREME_INTEGERS])
            tensor[place] = max(limits.min, min(rng.choice([near, chosen]), limits.max))


@random_runs(150)
def test_spoiled_ids_and_offsets_are_refused_where_the_reference_refuses_them(cpp, threads, rng):
    threads(rng.choice([1, 2, 3]))
    case, arguments = random_call(rng, cpp)
    while not case.looks_up:
        case, arguments = random_call(rng, cpp)
    spoil(rng, arguments[rng.choice(sorted({"ids", "offsets", "field_starts"} & set(arguments)))])
    try:
        case(oracle_arguments(arguments), reference)
    except (IndexError, ValueError) as error:
        with pytest.raises(type(error)):
            case(arguments)
    else:
        assert_sound(case, arguments)


@random_runs(60)
def test_any_numbers_give_results_and_gradients(cpp, rng):
    case, arguments = random_call(rng, cpp)
    for leaf in leaves(arguments):
        spoil(rng, leaf)
    results = case(arguments)
    expected = case(oracle_arguments(arguments), reference)
    assert [result.shape for result in results] == [result.shape for result in expected]
    gradients = torch.autograd.grad(results, leaves(arguments), results)
    assert [x.shape for x in gradients] == [x.shape for x in leaves(arguments)]


@random_runs(60)
def test_optimisers_follow_torchs_or_refuse_a_row_outside_the_table(cpp, threads, rng):
    threads(rng.choice([1, 2, 3]))
    rule, dtype, dim = rng.choice([*RULES]), rng.choice(DTYPES), size(rng, 1, 140)
    weight, exact = twins(size(rng, 1, 100_000 // dim), dim, dtype=dtype)
    give(sparse_gradient(weight, size(rng, 0, min(20_000, 30 * len(weight)))), weight, exact)
    rows = weight.grad._indices()
    if rng.random() < 0.3 and rows.numel():
        rows[0, rng.randrange(rows.numel())] = rng.choice([-1, len(weight), 2**63 - 1, -(2**63)])
        with pytest.raises(IndexError):
            ours(rule, [weight]).step()
        assert_same(weight, exact, 0)
        return
    ours(rule, [weight]).step()
    RULES[rule][1]([exact], lr=0.05).step()
    assert_same(weight, exact, 32 * torch.finfo(dtype).eps * float(exact.detach().abs().max() + 1))


@random_runs(40)
def test_models_match_the_reference_and_score_as_they_predict(cpp, threads, rng):
    threads(rng.choice([1, 2, 3]))
    name, fields = rng.choice([*MODELS, "nfm", "fm"]), size(rng, 2, 30)
    sizes, batch = [size(rng, 1, 50) for _ in range(fields)], size(rng, 1, 300)
    hidden = [size(rng, 1, 100) for _ in range(rng.randrange(4))]
    options = {"hidden": hidden} if name in WITH_MLP else {}
    model = MODELS[name](sizes, size(rng, 1, 40), sparse=rng.random() < 0.5, **options)
    for table in model.double().eval().tables():
        nn.init.normal_(table, std=0.2)
    known = rng.randrange(1, fields)
    ids = torch.randint(1 << 30, (batch, fields)) % torch.tensor(sizes)
    ids[:, :known] = ids[0, :known].clone()

    def results():
        logits = model(ids)
        gradients = torch.autograd.grad(logits.square().sum(), [*model.parameters()])
        return logits, *(gradient.to_dense() for gradient in gradients)

    with fastfm.use_backend("reference"):
        want = results()
    torch.testing.assert_close(results(), want)
    with torch.no_grad():
        torch.testing.assert_close(model(ids), want[0])
        torch.testing.assert_close(model.score(ids[0, :known], ids[:, known:]), want[0])


@random_runs(60)
def test_keys_are_numbered_as_a_dict_would(rng):
    index, known = _keys.KeyIndex(), {}
    for _ in range(3):
        bits = size(rng, 1, 64)
        keys = [rng.getrandbits(bits) for _ in range(size(rng, 0, 3000))]
        assert index.find(np.array(keys, np.uint64)).tolist() == [known.get(k, -1) for k in keys]
        codes = [known.setdefault(key, len(known)) for key in keys]
        assert index.add(np.array(keys, np.uint64)).tolist() == codes
    assert index.keys().tolist() == [*known]


@random_runs(60)
def test_texts_hash_by_their_bytes_alone_and_within_their_buffer(rng):
    text = np.frombuffer(rng.randbytes(size(rng, 0, 300)), np.uint8).copy()
    offsets = torch.randint(len(text) + 1, (size(rng, 0, 30),)).sort().values
    if rng.random() < 0.5:
        spoil(rng, offsets)
    spans = [*zip(offsets[:-1].tolist(), offsets[1:].tolist(), strict=True)]
    if all(0 <= start <= end <= len(text) for start, end in spans):
        alone = [_keys.hash_texts(np.array([0, b - a]), text[a:b].copy())[0] for a, b in spans]
        assert _keys.hash_texts(offsets.numpy(), text).tolist() == alone
    else:
        with pytest.raises(ValueError, match="outside the text"):
            _keys.hash_texts(offsets.numpy(), text)
