"""What the optimisers cannot do is refused by name, before any weight changes."""

import pytest
import torch
from torch import nn

from fastfm import optim

BAD_OPTIONS = [
    ("SGD", "momentum", 0.9),
    ("SGD", "nesterov", True),
    ("SGD", "dampening", 0.1),
    ("SGD", "lr", -1),
    ("SGD", "lr", "0.1"),
    ("SGD", "differentiable", True),
    ("Adagrad", "lr", float("nan")),
    ("Adagrad", "lr_decay", -1),
    ("Adagrad", "initial_accumulator_value", -1),
    ("Adagrad", "max_grad_norm", 0),
    ("Adam", "amsgrad", True),
    ("Adam", "betas", (0.9, 1.0)),
    ("Adam", "betas", 0.9),
    ("Adam", "eps", -1),
    ("Adam", "weight_decay", None),
]


def with_gradient():
    parameter = nn.Parameter(torch.ones(3, 2))
    parameter.grad = torch.ones(3, 2)
    return parameter


def assert_refused(optimizer, error, cause):
    first = optimizer.param_groups[0]["params"][0]
    with pytest.raises(error, match=cause):
        optimizer.step()
    assert (first == 1).all()
    assert not any(state.get("step") for state in optimizer.state.values())


@pytest.mark.parametrize(("name", "option", "value"), BAD_OPTIONS, ids=str)
def test_a_bad_option_wherever_it_is_given(name, option, value):
    kind, refusal = getattr(optim, name), pytest.raises((ValueError, TypeError), match=option)
    with refusal:
        kind([with_gradient()], **{option: value})
    optimizer = kind([{"params": [with_gradient()]}, {"params": [with_gradient()]}])
    with refusal:
        optimizer.add_param_group({"params": [with_gradient()], option: value})
    saved = optimizer.state_dict()
    saved["param_groups"][1][option] = value
    with refusal:
        optimizer.load_state_dict(saved)
    optimizer.param_groups[1][option] = value
    assert_refused(optimizer, (ValueError, TypeError), option)


@pytest.mark.parametrize("row", [-1, 3, 2**40])
def test_a_row_outside_the_parameter(target, row):
    if target.device == "cuda":
        pytest.skip("a device-side assert ends the process")
    table = nn.Parameter(torch.ones(3, 2))
    table.grad = torch.sparse_coo_tensor(
        [[0, row]], torch.ones(2, 2), (3, 2), check_invariants=False
    )
    assert_refused(optim.Adam([with_gradient(), table]), IndexError, f"row {row}, .* 3 rows")


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize(
    ("tensor", "cause"),
    [
        (lambda: torch.ones(2, 2).to_sparse_csr(), "sparse_csr"),
        (lambda: torch.ones(2, 2).to_sparse(), "sparse_coo"),
        (lambda: torch.ones(2, dtype=torch.complex64), "complex64"),
    ],
)
def test_other_layouts_and_dtypes(tensor, cause):
    odd = tensor().requires_grad_()
    odd.grad = tensor()
    assert_refused(optim.Adam([with_gradient(), odd]), TypeError, cause)


def test_rowwise_needs_whole_rows():
    table = nn.Parameter(torch.ones(3, 2))
    table.grad = torch.ones(3, 2).to_sparse()
    assert_refused(optim.Adagrad([with_gradient(), table], rowwise=True), ValueError, "rowwise")


def test_state_of_another_shape_or_optimiser():
    parameters = [with_gradient(), with_gradient()]
    rowwise = optim.Adagrad(parameters, rowwise=True)
    rowwise.load_state_dict(torch.optim.Adagrad(parameters).state_dict())
    assert_refused(rowwise, ValueError, r"'sum' has shape \[3, 2\], not \[3\]")
    adam = optim.Adam(parameters)
    adam.load_state_dict(torch.optim.Adagrad(parameters).state_dict())
    assert_refused(adam, ValueError, "no 'exp_avg'")


def test_a_gradient_from_before_the_parameter_was_resized():
    table = with_gradient()
    table.data = torch.ones(2, 2)
    assert_refused(optim.SGD([with_gradient(), table]), ValueError, r"its gradient is \[3, 2\]")
