"""Building, the stored form, bad input, and what an index leaves behind."""

import dataclasses
import gc
import json
import sys
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse
import torch

from index.search import Queries, SearchIndex, build_index
from index.search.arrange import FLAT_ROWS
from kernels.errors import DeviceError
from kernels.search.faiss_index import load_faiss
from tests.index.search.brute_force import check_hits, random_matrix, random_queries, true_scores
from towers.errors import InputError

CPU = torch.device("cpu")


@pytest.fixture
def small():
    random = np.random.default_rng(0)
    return random.standard_normal((70, 6), np.float32), random_matrix(random, 70, 9), random_queries(random, 2, 6, 9)


@pytest.fixture(scope="module")
def clusters():
    random, size = np.random.default_rng(0), 2 * FLAT_ROWS
    points = random.normal(size=(60, 16))[random.integers(60, size=size + 60)] + 0.5 * random.normal(
        size=(size + 60, 16)
    )
    queries = dataclasses.replace(random_queries(random, 60, 16, 500), vectors=points[size:].astype("f"))
    return points[:size].astype("f"), random_matrix(random, size, 500), queries


@pytest.fixture(scope="module")
def built(device, clusters, tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    return folder, build_index(folder, *clusters[:2], device, sample=clusters[2])


def test_the_report_gives_the_recall_that_brute_force_sees(device, clusters, built):
    (vectors, matrix, queries), (folder, result) = clusters, built
    report, measured = json.loads(json.dumps(result.report)), queries.part(30, 60)
    assert report["kind"] == "ivf" and report["recall"] == min(entry["recall"] for entry in report["ranges"]) >= 0.98
    index, truth = SearchIndex.load(folder, device), true_scores(vectors[result.order], matrix[result.order], measured)
    assert index.backends["faiss"].startswith("faiss-gpu" if device.type == "cuda" else "faiss-cpu")
    assert [entry["plan"] for entry in report["ranges"][:2]] == ["faiss", "faiss"]
    for entry in report["ranges"][:2]:
        recall = check_hits(index.search(measured, entry["k"], plan="faiss"), entry["k"], *truth)
        assert recall == pytest.approx(entry["recall"], abs=0.005)
        assert entry["scanned_share"] < 0.3


def test_an_index_built_on_one_device_answers_alike_on_a_cpu(device, clusters, built):
    here, there = (SearchIndex.load(built[0], place).search(clusters[2], 20, plan="exact") for place in (device, CPU))
    torch.testing.assert_close(here.scores.cpu(), there.scores, rtol=1e-5, atol=1e-5)
    assert (here.rows.cpu() == there.rows).float().mean() > 0.99


def test_a_floor_of_one_runs_exact_and_says_so(clusters, tmp_path):
    report = build_index(tmp_path, *clusters[:2], CPU, recall_floor=1).report
    assert {entry["plan"] for entry in report["ranges"]} == {"exact"}
    assert set(SearchIndex.load(tmp_path, CPU).search(clusters[2], 5, plan="faiss").plans) == {"exact"}


def test_the_last_reference_frees_everything_without_the_collector(device, clusters, built):
    def use():
        index = SearchIndex.load(built[0], device)
        for plan in ("faiss", "exact"):
            index.search(clusters[2], 5, plan=plan)
        return weakref.ref(index.contents.vectors.halves), weakref.ref(index._searcher)

    use()
    gc.collect()
    gc.disable()
    try:
        allocated = torch.cuda.memory_allocated() if device.type == "cuda" else 0
        assert [reference() for reference in use()] == [None, None]
        assert allocated == (torch.cuda.memory_allocated() if device.type == "cuda" else 0)
    finally:
        gc.enable()


@pytest.mark.gpu
def test_indexes_come_and_go_while_another_thread_captures_and_searches(clusters, built, small):
    device, queries = torch.device("cuda", 0), clusters[2].part(0, 3)
    serving = SearchIndex.load(built[0], device)
    expected = serving.search(queries, 10, plan="faiss").rows

    def swap():
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(8):
                assert torch.equal(SearchIndex.load(built[0], device).search(queries, 10, plan="faiss").rows, expected)

    with ThreadPoolExecutor(1) as pool:
        swapping = pool.submit(swap)
        while not swapping.done():
            assert torch.equal(serving.search(queries, 10, plan="faiss").rows, expected)
            overlay = SearchIndex.from_arrays(*small[:2], device).search(small[2], 5, plan="exact")
            assert check_hits(overlay, 5, *true_scores(*small)) == 1
        swapping.result()


@pytest.mark.parametrize("dtype", ["<f2", ">f4", "<f8"])
def test_vectors_may_be_a_read_only_map_of_any_float_type(device, small, tmp_path, dtype):
    vectors, matrix, queries = small
    np.save(tmp_path / "given.npy", np.asfortranarray(vectors.astype(dtype)))
    given = np.load(tmp_path / "given.npy", mmap_mode="r")
    matrix.indices.flags.writeable = False
    assert build_index(tmp_path / "index", given, matrix, device).report["kind"] == "flat"
    hits = SearchIndex.load(tmp_path / "index", device).search(queries, 10, plan="faiss")
    assert check_hits(hits, 10, *true_scores(np.array(given, float), matrix, queries)) == 1
    assert hits.plans == ["faiss", "faiss"]


@pytest.mark.parametrize("value", [np.nan, -np.inf, 1e39])
def test_a_vector_that_float32_cannot_hold_is_refused_by_its_row(small, tmp_path, value):
    vectors = small[0].astype(float)
    vectors[41, 2] = value
    with pytest.raises(InputError, match="row 41"):
        build_index(tmp_path / "index", vectors, small[1], CPU)
    assert not (tmp_path / "index").exists()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "search.json").write_text('{"version": 2}'), "search.json has format 2"),
        (lambda folder: (folder / "words.npy").write_bytes((folder / "words.npy").read_bytes()[:-9]), "cut short"),
        (lambda folder: np.save(folder / "scales.npy", np.ones(3, "f")), r"scales.npy holds float32 \[3\]"),
    ],
)
def test_files_that_do_not_fit_are_refused_by_name(small, tmp_path, damage, message):
    build_index(tmp_path, *small[:2], CPU)
    damage(tmp_path)
    with pytest.raises(InputError, match=message):
        SearchIndex.load(tmp_path, CPU)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"features": np.array([9])}, "no column"),
        ({"features": np.array([-1])}, "no column"),
        ({"weights": np.float32([np.nan])}, "NaN"),
        ({"vectors": np.full((1, 6), np.inf, "f")}, "infinity"),
        ({"vectors": np.ones((1, 5), "f")}, "5 dimensions, and the index has 6"),
        ({"offsets": np.array([0, 2])}, "offsets"),
        ({"offsets": np.array([0])}, "2 offsets"),
    ],
)
def test_a_bad_query_never_reaches_a_kernel(device, small, change, message):
    index = SearchIndex.from_arrays(*small[:2], device)
    good = Queries(np.ones((1, 6), "f"), np.array([0, 1]), np.array([3]), np.ones(1, "f"))
    with pytest.raises(ValueError, match=message):
        index.search(dataclasses.replace(good, **change), 5, plan="exact")
    assert check_hits(index.search(good, 5, plan="exact"), 5, *true_scores(*small[:2], good)) == 1


def test_a_mask_or_k_that_does_not_fit_is_refused(device, small):
    index = SearchIndex.from_arrays(*small[:2], device)
    with pytest.raises(ValueError, match=r"mask must be torch.int32 \[2, 3\]"):
        index.search(small[2], 5, plan="exact", mask=torch.zeros((1, 2), dtype=torch.int32, device=device))
    with pytest.raises(ValueError, match="k must be from 1 to 10000"):
        index.search(small[2], 10_001, plan="exact")


def test_a_gpu_with_faiss_cpu_is_an_error_that_names_the_fix(monkeypatch):
    monkeypatch.setitem(sys.modules, "faiss", types.ModuleType("faiss"))
    with pytest.raises(DeviceError, match=r"uninstall faiss-cpu and install adframe\[gpu\]"):
        load_faiss(torch.device("cuda", 0))


def test_no_queries_give_no_rows(device):
    index = SearchIndex.from_arrays(np.ones((3, 2), "f"), scipy.sparse.csr_array((3, 0)), device)
    hits = index.search(random_queries(np.random.default_rng(0), 0, 2, 0), 4, plan="faiss")
    assert hits.rows.shape == (0, 4) and hits.plans == []
