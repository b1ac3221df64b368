import pyarrow as pa

from towers.retrieval.features import RANGES, AdFeatures
from towers.schema import Field

FIELDS = [
    Field("size", "categorical", "ad"),
    Field("price", "numeric", "ad"),
    Field("tags", "multi", "ad", "|"),
    Field("title", "categorical", "ad"),
]
ADS = pa.Table.from_pylist(
    [
        {"ad_id": str(n), "size": str(n % 2), "price": float(n), "tags": ["x", "y"][: n % 3], "title": f"title {n}"}
        for n in range(100)
    ]
)


def named(table):
    features = AdFeatures.fit("ad_id", FIELDS, ADS)
    matrix = features.matrix(table)
    assert set(matrix.data) <= {1}
    return [features.names.array.take(matrix[[row]].indices).to_pylist() for row in range(len(table))]


def test_an_ad_has_its_id_its_values_and_its_range():
    assert named(ADS.take([0, 50, 99])) == [
        ["ad_id=0", "size=0", "price=..10"],
        ["ad_id=50", "size=0", "price=50..60", "tags=x", "tags=y"],
        ["ad_id=99", "size=1", "price=90.."],
    ]


def test_other_spellings_give_the_same_features():
    raw = pa.table({"ad_id": [50], "size": [0.0], "price": ["59.9"], "tags": ["y | x|y"]})
    assert named(raw) == named(ADS.take([50]))


def test_what_is_unseen_missing_or_absent_is_left_out():
    assert named(pa.table({"ad_id": ["007", None], "size": ["9", None], "price": ["free", None]})) == [[], []]
    assert named(ADS.slice(0, 0)) == []


def test_a_value_that_names_one_ad_is_no_feature():
    assert AdFeatures.fit("ad_id", FIELDS, ADS).sizes == [100, 2, RANGES, 2, 0]
