import copy

import numpy as np
import pytest
import torch

from towers.ctr import DCN, MODELS, DCNv2, FieldEmbeddings, Slot, example_inputs, spool
from towers.ctr.sparse import Rows, SparseTable
from towers.options import CLICK_MODELS

SLOTS = [Slot(5), Slot(0, ad=True), Slot(7, 4, ad=True), Slot(0), Slot(6, 3, "sum"), Slot(9, ad=True)]
BUILDERS = {
    **MODELS,
    "mixture": lambda slots, **sizes: DCNv2(slots, experts=2, rank=3, structure="stacked_parallel", **sizes),
    "normalised": lambda slots, **sizes: DCN(slots, batch_norm=True, dropout=0.5, **sizes),
}


def randomised(module):
    generator = torch.Generator().manual_seed(0)
    for name, parameter in module.named_parameters():
        parameter.data.normal_(0, 0.3, generator=generator)
        if "tables" in name and len(parameter) > 1:
            parameter.data[0] = 0
    return module.eval()


@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.parametrize("slots", [SLOTS, [4, 9], [Slot(0, ad=True)]], ids=["mixed", "sizes", "one number"])
def test_models_trace_and_score_each_row_alone(name, slots, device):
    model = randomised(BUILDERS[name](slots, dim=4, hidden=(8, 8))).to(device)
    traced = torch.fx.symbolic_trace(model)
    inputs = [tensor.to(device) for tensor in example_inputs(model.embeddings.slots, 9)]
    together = model(*inputs)
    assert together.std() > 0
    for rows in (0, 1, 2):
        torch.testing.assert_close(traced(*(tensor[:rows] for tensor in inputs)), together[:rows])
    before = model.logits(*inputs)
    model.intercept().data += 1
    torch.testing.assert_close(model.logits(*inputs), before + 1)


def test_padding_does_not_count_in_a_mean():
    embeddings = randomised(FieldEmbeddings([Slot(4, 3)], 2))
    table, none = embeddings.tables[0].weight, torch.empty(3, 0)
    vectors = embeddings(torch.tensor([[1, 0, 3], [2, 0, 0], [0, 0, 0]]), none, none, none)[:, 0]
    torch.testing.assert_close(vectors, torch.stack([(table[1] + table[3]) / 2, table[2], torch.zeros(2)]))


@pytest.mark.parametrize("summed", [False, True])
def test_the_sparse_table_gives_the_plain_tables_vectors_and_gradients(summed, device):
    plain = randomised(FieldEmbeddings(SLOTS, 3, summed=summed))
    sparse = SparseTable(copy.deepcopy(plain), Rows(SLOTS), regularization=0).to(device)
    inputs = example_inputs(SLOTS, 6)
    expected, found = plain(*inputs), sparse(*(tensor.to(device) for tensor in inputs))
    torch.testing.assert_close(found.cpu(), expected)
    before = sparse.weight.clone()
    for vectors in (expected, found):
        vectors.sin().sum().backward()
    sparse.step(1.0)
    gradient = torch.cat([table.weight.grad for table in plain.tables])
    direction = torch.nn.functional.normalize
    torch.testing.assert_close(direction(before - sparse.weight).cpu(), direction(gradient), atol=1e-4, rtol=0)


def test_a_spool_gives_each_row_once_from_small_windows(monkeypatch):
    monkeypatch.setattr(spool, "_WINDOW_BYTES", 2400)
    monkeypatch.setattr(spool, "_RUNS", 8)
    numbers = np.arange(1000, dtype=np.int32)[:, None]
    with spool.Spool([1, 0, 0, 1]) as rows:
        for part in np.split(numbers, [1, 400]):
            rows.append([part, part[:, :0], part[:, :0], np.float32(part / 2)], np.float32(part[:, 0] % 2))
        batches = list(rows.batches(range(3, 900), 32, torch.device("cpu"), np.random.default_rng(0)))
    ids, halves, labels = (
        torch.cat(part) for part in zip(*((x[0][:, 0], x[3][:, 0], y) for x, y in batches), strict=True)
    )
    assert ids.tolist() != sorted(ids.tolist()) == list(range(3, 900))
    assert torch.equal(halves, ids / 2) and torch.equal(labels, (ids % 2).float())
    assert all(32 <= len(labels) < 64 for _, labels in batches)


def test_the_settings_name_every_model():
    assert tuple(MODELS) == CLICK_MODELS
