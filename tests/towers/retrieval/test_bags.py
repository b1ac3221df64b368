import pytest
import torch

from towers.retrieval.bags import Bags, sum_bags


@pytest.mark.parametrize(("entries", "width"), [(0, 3), (50, 1), (200, 37)])
def test_sums_and_their_gradient_are_those_of_a_dense_product(device, entries, width):
    torch.manual_seed(0)
    rows, bags, weights = torch.randint(9, [entries]), torch.randint(7, [entries]), torch.randn(entries)
    dense = torch.zeros(7, 9).double().index_put_((bags, rows), weights.double(), accumulate=True)
    table, gradient = torch.randn(9, width, device=device, requires_grad=True), torch.randn(width, 7).T
    sums = sum_bags(table, Bags(rows.to(device), bags.to(device), weights.to(device), 7))
    sums.backward(gradient.to(device))
    torch.testing.assert_close(sums.cpu(), (dense @ table.cpu().double()).float())
    torch.testing.assert_close(table.grad.cpu(), (dense.T @ gradient.double()).float())
