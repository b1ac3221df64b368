"""The callable: its arguments, its errors, threads, and its memory."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from kernels import dpiframe
from kernels.dpiframe import run_cpu
from tests.kernels.dpiframe.checks import SLOTS, USER, Function, assert_same, move, reference, trained
from tests.kernels.dpiframe.emulator import emulate
from towers.ctr import DCNv2, example_inputs


def ranker(device):
    return trained(DCNv2(SLOTS, hidden=(32,), cross_layers=1)).to(device)


def batch(rows, device, seed=0):
    return move(example_inputs(SLOTS, rows, seed=seed), device)


def own_stream(device):
    return torch.cuda.stream(torch.cuda.Stream()) if device.type == "cuda" else nullcontext()


@pytest.fixture(scope="module")
def pair(device):
    model = ranker(device)
    return model, dpiframe.compile(model, batch(0, device))


def test_results_outlive_the_next_call(pair, device):
    model, fast = pair
    batches = [batch(40, device, seed) for seed in range(3)]
    for answer, given in zip([fast(*given) for given in batches], batches, strict=True):
        assert_same(answer, reference(model, given))


def test_threads_get_the_answers_that_they_get_alone(pair, device):
    _, fast = pair
    batches = [batch(rows, device, rows) for rows in (3, 700, 64, 700, 2000, 1)]
    alone = [fast(*given).cpu() for given in batches]

    def repeat(given):
        with own_stream(device):
            return [answer.cpu() for answer in [fast(*given) for _ in range(10)]]

    with ThreadPoolExecutor(len(batches)) as threads:
        for answers, expected in zip(threads.map(repeat, batches), alone, strict=True):
            assert all(torch.equal(answer, expected) for answer in answers)


def test_one_model_serves_while_others_are_compiled_and_warmed(pair, device):
    _, fast = pair
    given = batch(100, device)
    expected = fast(*given)

    def load():
        with own_stream(device):
            model = ranker(device)
            other = dpiframe.compile(model, given)
            other.warm(0, 1, 100, 1000)
            return model, other

    with ThreadPoolExecutor(2) as threads:
        loads = [threads.submit(load) for _ in range(2)]
        while not all(loading.done() for loading in loads):
            assert torch.equal(fast(*given), expected)
    for model, other in (loading.result() for loading in loads):
        assert_same(other(*given), reference(model, given))


def test_keywords_strides_and_either_id_type_are_accepted(pair, device):
    model, fast = pair
    user_ids, user_numbers, ad_ids, ad_numbers = given = batch(6, device)
    with torch.inference_mode():
        answer = fast(user_ids.long(), user_numbers.T.contiguous().T, ad_numbers=ad_numbers, ad_ids=ad_ids)
    assert_same(answer, reference(model, given))
    assert_same(fast(*(x[1:] for x in given)), reference(model, given)[1:])


@pytest.mark.parametrize("bad", [-1, 20, 2**31 - 1, 2**32 + 1])
def test_a_bad_id_is_never_read(pair, device, bad):
    model, fast = pair
    given = [x.long() if x.dtype == torch.int32 else x for x in batch(4, device)]
    expected = reference(model, given)
    given[2][1, 0] = bad
    if device.type == "cpu":
        with pytest.raises(IndexError, match="past the end of its embedding table"):
            fast(*given)
    else:
        answer = fast(*given)
        assert answer[1].isnan()
        assert_same(answer[[0, 2, 3]], expected[[0, 2, 3]])


def test_a_bad_id_in_the_example_is_named(device):
    with pytest.raises(IndexError, match="past the end of its table of 5 rows"):
        dpiframe.compile(nn.Embedding(5, 4).to(device), torch.tensor([5], device=device))


def test_a_bad_id_gives_nan_in_cuda_source():
    ids = torch.tensor([2, -1, 5, 2**32 + 1, 4])
    assert emulate(nn.Embedding(5, 4), (ids[:1],))(ids).isnan().all(1).tolist() == [False, True, True, True, False]


def test_wrong_inputs_are_named(pair, device):
    _, fast = pair
    user_ids, user_numbers, ad_ids, ad_numbers = batch(6, device)
    with pytest.raises(ValueError, match=r"ad_ids has shape \[5, 10\], and must have \[6, 10\]"):
        fast(user_ids, user_numbers, ad_ids[:5], ad_numbers)
    with pytest.raises(ValueError, match=r"ad_ids has shape \[6, 9\]"):
        fast(user_ids, user_numbers, ad_ids[:, 1:], ad_numbers)
    with pytest.raises(TypeError, match=r"ad_ids is torch\.float32"):
        fast(user_ids, user_numbers, ad_ids.float(), ad_numbers)
    with pytest.raises(ValueError, match="ad_numbers is on meta"):
        fast(user_ids, user_numbers, ad_ids, ad_numbers.to("meta"))
    with pytest.raises(TypeError, match="user_ids must be a tensor"):
        fast([1], user_numbers, ad_ids, ad_numbers)
    with pytest.raises(TypeError, match="ad_numbers"):
        fast(user_ids, user_numbers, ad_ids)


def test_a_pytorch_without_its_private_guards_works_and_still_checks(device, monkeypatch):
    monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards")
    model, given = ranker(device), batch(6, device)
    fast = dpiframe.compile(model, given)
    for _ in range(2):
        assert_same(fast(*given), reference(model, given))
    with pytest.raises(ValueError, match=r"ad_ids has shape \[6, 9\]"):
        fast(*given[:2], given[2][:, 1:], given[3])


def test_wrong_settings_are_named(device):
    model, given = ranker(device), batch(2, device)
    with pytest.raises(ValueError, match="unknown precision 'int8'"):
        dpiframe.compile(model, given, "int8")
    with pytest.raises(ValueError, match="shared names 'user', but the inputs are user_ids"):
        dpiframe.compile(model, given, shared=("user",))
    with pytest.raises(ValueError, match="not shared"):
        dpiframe.compile(model, given, shared=(*USER, "ad_ids", "ad_numbers"))
    with pytest.raises(ValueError, match="one device"):
        dpiframe.compile(model, move(given, "meta"))
    with pytest.raises(ValueError, match=r"user_ids has shape \[2, 55\].*it is shared"):
        dpiframe.compile(model, given, shared=USER)(*given)


class ByName(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleDict({name: nn.Embedding(5, 4) for name in ("town", "age", "brand")})
        self.drop = nn.Dropout()

    def forward(self, user, ad, scale=1.0):
        fields = user | ad
        return self.drop(sum(table(fields[name]) for name, table in self.tables.items())) * scale


def test_dictionaries_of_inputs_and_a_model_left_in_training_mode(device):
    model, one, ids = ByName().to(device), torch.tensor([1], device=device), torch.tensor([4, 0, 2], device=device)
    fast = dpiframe.compile(model, ({"town": one, "age": one}, {"brand": ids}, 2.0), shared=("user",))
    assert model.training and model.drop.training
    expected = reference(model, ({"town": one, "age": one + 2}, {"brand": ids}, 2.0))
    assert_same(fast({"age": one + 2, "town": one}, {"brand": ids}, 2.0), expected)
    with pytest.raises(ValueError, match=r"must stay 2\.0"):
        fast({"age": one, "town": one}, {"brand": ids}, 3.0)


def test_the_model_sees_a_dictionary_in_the_examples_order():
    model, ones = Function(lambda m, fields: torch.stack(list(fields.values()), 1)), torch.ones(1)
    fast = dpiframe.compile(model, ({"b": ones, "a": ones},))
    assert fast({"b": ones * 2, "a": ones}).tolist() == [[2, 1]]
    with pytest.raises(TypeError, match="arranged as in the example"):
        fast({"b": ones})


def test_dropping_it_frees_everything_without_the_collector(device):
    def used():
        return torch.cuda.memory_allocated() if device.type == "cuda" else 0

    given = batch(50, device)
    dpiframe.compile(ranker(device), given)(*given)
    gc.collect()
    gc.disable()
    try:
        before, model = used(), ranker(device)
        table = weakref.ref(model.embeddings.tables[0].weight.untyped_storage())
        fast = dpiframe.compile(model, given)
        fast(*given)
        del model
        assert table() is not None
        del fast
        assert table() is None and used() == before
    finally:
        gc.enable()


def test_the_same_architecture_is_compiled_once():
    cpu = torch.device("cpu")
    dpiframe.compile(ranker(cpu), batch(2, cpu))
    misses = run_cpu._engine.cache_info().misses
    dpiframe.compile(ranker(cpu), batch(7, cpu))
    assert run_cpu._engine.cache_info().misses == misses
