import numpy as np
import pytest
import torch

from kernels.search import inverted_list
from kernels.search.inverted_list import TILE, build_inverted_list, has_features, spread_over_banks
from tests.index.search.brute_force import random_matrix


def build(matrix, device, order):
    arrays = (torch.from_numpy(array).to(device) for array in (matrix.indptr, matrix.indices))
    return build_inverted_list(*arrays, matrix.shape[1], torch.from_numpy(order).to(device))


def read_list(postings, feature):
    """The layout as its module states it, read with Python's integers."""
    offsets = postings.offsets.cpu().numpy()
    record, tiles = postings.words[offsets[feature] : offsets[feature + 1]].cpu().numpy(), postings.tiles
    if len(record) > 2 * tiles:
        places = record[tiles + 1 :].view(np.uint16).tolist()
        return [tile * TILE + place for tile in range(tiles) for place in places[record[tile] : record[tile + 1]]]
    packed, bits = int.from_bytes(record.tobytes(), "little"), postings.row_bits
    numbers = [packed >> at & (1 << bits) - 1 for at in range(0, 32 * len(record), bits or 1)]
    return [number - 1 for number in numbers if number]


@pytest.mark.parametrize("size", [0, 1, 255, 256, TILE, 3 * TILE + 1])
def test_each_list_holds_its_rows_in_order(device, size):
    random = np.random.default_rng(size)
    matrix, order = random_matrix(random, size, 20_000), random.permutation(size)
    postings, columns = build(matrix, device, order), matrix[order].tocsc()
    for feature in [*range(20), *range(20, 20_000, 97), 19_999]:
        assert (
            read_list(postings, feature)
            == columns.indices[columns.indptr[feature] : columns.indptr[feature + 1]].tolist()
        )


@pytest.mark.gpu
@pytest.mark.parametrize("chunk", [5000, 1 << 26])
def test_both_devices_build_the_same_bytes(monkeypatch, chunk):
    monkeypatch.setattr(inverted_list, "_CHUNK_POSTINGS", chunk)
    random = np.random.default_rng(0)
    matrix, order = random_matrix(random, 5 * TILE + 9, 50_000), random.permutation(5 * TILE + 9)
    on_cpu, on_gpu = build(matrix, "cpu", order), build(matrix, "cuda", order)
    assert torch.equal(on_cpu.offsets, on_gpu.offsets.cpu())
    assert torch.equal(on_cpu.words, on_gpu.words.cpu())


def bank_conflicts(rows):
    """The turns that shared memory takes for the first 256 postings, of which a warp adds every eighth at once."""
    return sum(np.bincount(np.array(rows[first:256:8]) % 32).max() for first in range(8))


@pytest.mark.gpu
def test_spreading_over_banks_keeps_each_lists_rows():
    random, size = np.random.default_rng(1), 2 * TILE + 300
    matrix = random_matrix(random, size, 2000)
    built, spread = (build(matrix, "cuda", np.arange(size)) for _ in range(2))
    spread_over_banks(spread)
    for feature in [*range(20), *range(20, 2000, 97)]:
        assert sorted(read_list(spread, feature)) == read_list(built, feature)
    assert bank_conflicts(read_list(spread, 1)) < 0.7 * bank_conflicts(read_list(built, 1))
    assert (has_features(spread, TILE + 5, np.arange(2000)) == matrix[[TILE + 5]].toarray()[0]).all()


@pytest.mark.parametrize("column", [-1, 3])
def test_a_column_outside_the_matrix_is_refused(device, column):
    with pytest.raises(ValueError, match="column number outside 0 to 2"):
        build_inverted_list(torch.tensor([0, 1], device=device), torch.tensor([column], device=device), 3)
