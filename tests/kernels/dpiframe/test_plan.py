"""What a GPU would launch, and in which order. None of this needs one."""

import pytest
import torch
from torch import nn

from kernels.dpiframe.program import generate
from kernels.dpiframe.run_cuda import _waits, bucket_of
from tests.kernels.dpiframe.checks import SLOTS, USER, Function, kinds, trained
from tests.kernels.dpiframe.emulator import gpu_plan
from tests.kernels.dpiframe.random_models import RandomModel, random_inputs
from towers.ctr import DCN, DCNv2, DeepFM, Slot, WideDeep, example_inputs

FIELDS = [Slot(10 + field) for field in range(12)]


def plan_of(kind, slots=FIELDS, settings=None, **options):
    return gpu_plan(kind(slots, hidden=(64, 64, 64), **settings or {}).eval(), example_inputs(slots, 2), **options)


@pytest.mark.parametrize("kind", [DCN, WideDeep, DeepFM])
def test_all_but_the_products_fuses(kind):
    assert kinds(plan_of(kind, SLOTS)) == ["fused", "product"] * 3 + ["fused"]
    assert kinds(plan_of(kind, SLOTS, precision="half")) == ["fused", "product", "product", "product", "fused"]


@pytest.mark.parametrize("precision", ["float32", "half"])
@pytest.mark.parametrize(("kind", "products"), [(DCN, 3), (WideDeep, 3), (DeepFM, 3), (DCNv2, 6)])
def test_on_hopper_nothing_runs_between_the_products(kind, products, precision):
    plan = plan_of(kind, SLOTS, target="hopper", precision=precision)
    assert kinds(plan) == ["fused", *["product"] * products, "fused"]
    assert [buffer.pitch for buffer in plan.launches[-2].writes] == [2]  # of the last layer, only a sum for each tile


def test_all_tables_are_one_lookup():
    assert plan_of(DeepFM).launches[0].summary.startswith("lookup in 24 tables")
    apart = plan_of(DCN, merge_lookups=False)
    assert sum(launch.summary == "lookup in 1 table" for launch in apart.launches) == 12


def test_a_kernel_does_not_grow_with_the_fields():
    few, many = (plan_of(DeepFM, SLOTS * times).launches[0] for times in (9, 10))
    assert len(few.stages) == len(many.stages)


def test_a_python_sum_over_fields_is_one_lookup_and_one_reduction():
    tables = nn.ModuleList(nn.Embedding(5, 1) for _ in range(12))
    model = Function(lambda m, ids: sum(table(ids[:, n]) for n, table in enumerate(m.tables)), tables=tables)
    (launch,) = gpu_plan(model, (torch.zeros(2, 12, dtype=torch.int64),)).launches
    assert sum(value.op == "lookup" for stage in launch.stages for value in stage.values) == 1


def test_batch_norm_folds_into_the_product():
    plain, normed = (plan_of(WideDeep, settings={"batch_norm": on}, precision="half") for on in (False, True))
    assert str(plain) == str(normed)
    assert plain.launches[1].summary == "192 -> 64 in float16, bias, relu"


@pytest.mark.parametrize(
    ("order", "branches", "streams"),
    [
        ("breadth", "cdcdcdcc", "01010100"),
        ("breadth-shortest", "dcdcdccc", "01010111"),
        ("depth", "cccccddd", "00000111"),
        ("single", "cccccddd", "00000000"),
    ],
)
def test_launch_order(order, branches, streams):
    """In half, the cross network is three products with two kernels between, and the MLP three products."""
    first, *middle, head = plan_of(DCNv2, precision="half", order=order).launches
    assert "".join("d" if "-> 64" in launch.summary else "c" for launch in middle) == branches
    assert "".join(str(launch.stream) for launch in middle) == streams
    assert (first.after, len(head.after), head.stream) == ([], 2, 0)


@pytest.mark.parametrize(("cross_layers", "leader"), [(2, "192 -> 64"), (3, "192 -> 192")])
def test_the_longer_branch_starts_and_the_explicit_one_on_a_tie(cross_layers, leader):
    assert plan_of(DCNv2, settings={"cross_layers": cross_layers}).launches[1].summary.startswith(leader)


def test_the_users_share_is_computed_once():
    plan = plan_of(WideDeep, SLOTS, shared=USER)
    once = [launch.summary for launch in plan.launches if launch.shared]
    assert once[0].startswith("lookup in 8 tables") and once[1:] == ["96 -> 64 in float32"]
    assert "128 -> 64 in split halves" in str(plan)


def test_the_users_columns_are_found_inside_one_id_matrix():
    class Joined(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.linear = nn.Embedding(9, 16), nn.Linear(80, 32)

        def forward(self, user, ad):
            return self.linear(self.table(torch.cat([user, ad], 1) + 1).flatten(1))

    ids = torch.zeros(2, 5, dtype=torch.int64)
    assert "once: 48 -> 32" in str(gpu_plan(Joined(), (ids[:1, :3], ids[:, 3:]), shared=("user",)))


def test_a_path_round_a_product_makes_no_cycle():
    model = Function(lambda m, x: x.tanh() * m.linear(x.tanh().relu()), linear=nn.Linear(32, 32))
    assert kinds(gpu_plan(model, (torch.zeros(2, 32),))) == ["fused", "product", "fused"]


def test_other_weights_and_table_sizes_give_the_same_source():
    grown = [Slot(slot.size * 3, slot.width, slot.pooling, slot.ad) for slot in SLOTS]
    first, second = (plan_of(DeepFM, slots, {"batch_norm": True}, target="hopper") for slots in (SLOTS, grown))
    assert generate(first) == generate(second)


@pytest.mark.parametrize("seed", range(16))
def test_launches_that_share_a_buffer_are_ordered(seed):
    target = "hopper" if seed % 2 else "cuda"
    launches = gpu_plan(trained(RandomModel(seed)), random_inputs(2), target=target).launches
    earlier = []
    for number, launch in enumerate(launches):
        earlier.append({*launch.after, *(n for direct in launch.after for n in earlier[direct])})
        for other, before in enumerate(launches[:number]):
            if set(before.writes) & set(launch.buffers) or set(before.reads) & set(launch.writes):
                assert other in earlier[number]


def test_streams_fork_after_the_lookup_and_join_at_the_head():
    assert _waits(plan_of(DCNv2, target="hopper").launches) == [[], [], [0], [], [], [], [], [6], []]


def test_the_caller_waits_for_a_branch_that_ends_on_another_stream():
    model = Function(lambda m, x: (m.a(x), m.b(x)), a=nn.Linear(32, 32), b=nn.Linear(32, 32))
    assert _waits(gpu_plan(model, (torch.zeros(2, 32),), target="hopper").launches) == [[], [], [0], [2]]


def test_buckets_hold_their_batches_with_little_to_spare():
    assert [bucket_of(rows) for rows in (1, 8, 9, 512, 513, 1000, 1025, 2048)] == [8, 8, 16, 512, 768, 1024, 1536, 2048]
