"""Files as other tools write them, from `init` to what the catalogue holds."""

import json

import pytest

from index.catalog.users import look_up_users
from index.rules.language import passes
from index.sources.sync import sync_sources
from tests.workspaces import ignore, opened
from towers.progress import silent


def profile(root, user_id):
    with opened(root) as workspace:
        return look_up_users(workspace.database, [user_id])[user_id]


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.mark.parametrize("form", ["['{}', '{}']", "['{}' '{}']", "{{{},{}}}", "[{}, {}]", "('{}', '{}')"])
def test_an_ad_that_excludes_customers_is_kept_from_one(init, tmp_path, form):
    rule = {"not": {"field": "kind", "in": ["customer"]}}
    ads = init(
        ads=f'ad_id,topic,targeting\na1,"{form.format("cars", "food")}","{rule}"\na2,golf,\n',
        users=f'user_id,kind,history\nu1,"{form.format("sport", "customer")}","{form.format("a2", "a1")}"\n',
    )
    user = profile(tmp_path / "w", "u1")
    assert [ad["fields"]["topic"] for ad in ads.values()] == [["cars", "food"], ["golf"]]
    assert user.fields["kind"] == ["sport", "customer"]
    assert not passes(ads["a1"]["targeting"], user.fields)


def test_a_list_that_numpy_shortened_names_its_line(init):
    assert "line 3, column tags" in init(ads="ad_id,tags\na1,[1 2]\na2,[1 2 3 ... 8 9]\n")
    assert "line 3, column tags" in init(users="user_id,tags\nu1,[1 2]\nu2,[1 2 3 ... 8 9]\n")


def test_each_source_has_its_own_encoding_also_after_init(init, tmp_path):
    files = {"ads": "ad_id,city\na1,Plzeň\n".encode("cp1250"), "users": "user_id,home\nu1,Plzeň\n"}
    assert "ads, line 2" in init(**files)
    assert "read.users.encoding" in init("--read", "encoding=cp1250", **files)
    assert init("--read", "ads.encoding=cp1250", **files)["a1"]["fields"] == {"city": "Plzeň"}
    (tmp_path / "ads").write_bytes("ad_id,city\na1,Plzeň\na2,Třebíč\n".encode("cp1250"))
    with opened(tmp_path / "w") as workspace:
        sync_sources(workspace, force=False, progress=silent, warn=ignore)
    assert profile(tmp_path / "w", "u1").fields == {"home": "Plzeň"}


@pytest.mark.parametrize("names", ["user_id,ad_id,time", '["user_id", "ad_id", "time"]'])
@pytest.mark.parametrize("key", ["column_names", "events.column_names", "COLUMN_NAMES", "EVENTS__COLUMN_NAMES"])
def test_column_names_by_flag_or_variable(init, monkeypatch, key, names):
    if key.isupper():
        monkeypatch.setenv(f"ADFRAME_READ__{key}", names)
    flags = () if key.isupper() else ("--read", f"{key}={names}")
    assert list(init(*flags, events="1::7::1767225600\n2::8::1767225601\n")) == ["7", "8"]


def test_nested_json(init, tmp_path):
    ad = {"labels": {"topics": ["x"]}, "paths": [["a"], ["b"]], "offers": [{"n": 1}], "raw": {"n": 2}}
    ads = init(
        *("--ignore", "raw"),
        ads=lines({"item_id": "a1", **ad}),
        events=lines(*({"user": {"id": "u1", "depth": n}, "item": {"id": "a1"}} for n in range(3))),
    )
    assert ads["a1"]["fields"] == {"labels.topics": ["x"], "paths": ["a", "b"], "offers": ['{"n":1}']}
    assert list(profile(tmp_path / "w", "u1").history) == ["a1"] * 3


def test_an_object_in_a_cell_is_no_id(init):
    assert "line 2, column user" in init(events="user,ad_id\n\"{'id': 'u1', 'depth': 2}\",a1\n")


def test_a_bid_that_is_an_object_stops(init):
    assert "bid must be" in init(ads=lines({"id": "a1", "bid": {"value": 2}}))


def test_an_object_or_its_part_can_be_named_as_a_part_of_the_ad(init):
    rule = {"field": "city", "in": ["Ulm"]}
    flags = ("--column", "rule=targeting", "--column", "bid.value=bid")
    ad = init(*flags, ads=lines({"id": "a1", "bid": {"value": 2}, "rule": rule}))["a1"]
    assert (ad["bid"], ad["targeting"]) == (2, rule)


def test_typed_headers(init):
    ads = init(ads="item_id:token\tkinds:token_seq\n01\tLamp Desk\n2\tChair\n")
    assert [(key, ad["fields"]) for key, ad in ads.items()] == [
        ("01", {"kinds": ["Lamp", "Desk"]}),
        ("2", {"kinds": ["Chair"]}),
    ]


def test_columns_that_the_settings_name_are_read_as_written(init, tmp_path):
    init(users="user_id\nu1\n")
    settings = tmp_path / "w" / "adframe.toml"
    settings.write_text(settings.read_text() + '[fields."kinds:token_seq"]\nrole = "user"\n')
    (tmp_path / "users").write_text("user_id:token\tkinds:token_seq\nu1\tLamp Desk\n")
    with opened(tmp_path / "w") as workspace:
        sync_sources(workspace, force=False, progress=silent, warn=ignore)
    assert profile(tmp_path / "w", "u1").fields == {"kinds:token_seq": "Lamp Desk"}
