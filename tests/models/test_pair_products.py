"""The kernel that makes the input of PNN's MLP."""

import pytest
import torch

from fastfm.ops.pair_products import with_pair_products


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_matches_each_pairs_dot_product(cpp, dtype, threads):
    threads(3)
    shapes = [(3, fields, dim) for fields in (1, 2, 5, 16, 17, 18, 39) for dim in (1, 3, 16, 70)]
    for batch, fields, dim in [*shapes, (0, 3, 2), (900, 9, 10), (1, 200, 4)]:
        x = torch.randn(fields, batch, dim + 1, dtype=dtype).transpose(0, 1)[..., :dim]
        exact = x.double().requires_grad_()
        i, j = torch.triu_indices(fields, fields, 1)
        want = torch.cat([exact.flatten(1), (exact[:, i] * exact[:, j]).sum(2)], 1)
        got, upstream = with_pair_products(x.requires_grad_()), torch.randn(want.shape)
        close = {"rtol": 0, "atol": 400 * torch.finfo(dtype).eps, "check_dtype": False}
        torch.testing.assert_close(got, want, **close)
        gradients = (
            torch.autograd.grad(got, x, upstream),
            torch.autograd.grad(want, exact, upstream),
        )
        torch.testing.assert_close(*gradients, **close)
    assert set(cpp.launches) == {"pair_products_forward", "pair_products_backward"}
