"""What a column means, from `init` to the catalogue and to the log that training reads."""

import json
import re
import shlex
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

from app.cli import main
from index.catalog.users import look_up_users
from index.errors import RejectedError
from index.sources import counted, reading
from index.sources.log import load_log
from index.sources.sync import sync_sources
from tests.app.test_read_settings import lines
from tests.docs.reader import blocks, commands
from tests.workspaces import ignore, opened
from towers.errors import InputError
from towers.progress import silent
from towers.tables import read_batches

T = 1_767_225_600


def running(ads):
    return [key for key, ad in ads.items() if ad["status"] == "active"]


def events_of(root, warn=ignore):
    with opened(root) as workspace:
        log = load_log(workspace, warn=warn)
        first, second = (pa.concat_tables(log.events(), promote_options="default") for _ in range(2))
    assert first.equals(second)
    return first


def outcomes(root, label):
    return [(row["user_id"], row["ad_id"], row[label]) for row in events_of(root).to_pylist()]


def resync(root, force=False):
    with opened(root) as workspace:
        sync_sources(workspace, force=force, progress=silent, warn=ignore)


def advised(message):
    """The first flags that a stop names."""
    return shlex.split(re.search(r'--(column|label) "[^"]+"( --click-values \S+?(?=\.? ))?', message)[0])


def test_a_google_ads_export(init):
    ads = init(
        ads="Ad ID,Ad status,Ad group state,Status,Default max. CPC,Max. CPC,Avg. CPC,End date,Enhanced CPC\n"
        "1,Enabled,enabled,Eligible (limited),0.50, --,0.1,[],Disabled\n"
        "2,Enabled,enabled,Approved,0.50,auto: 0.75,0.1,2031-05-01,Disabled\n"
        "3,Removed,enabled,Eligible,0.50, --,0.1, --,Enabled\n"
        "4,Enabled,paused,Eligible,0.50, --,0.1, --,Enabled\n"
        "5,Enabled,enabled,Not eligible,0.50, --,0.1, --,Enabled\n"
        "6,Enabled,enabled,Campaign ended,0.50, --,0.1, --,Enabled\n"
    )
    assert running(ads) == ["1", "2"]
    assert [(ads[key]["bid"], ads[key]["ends_at"]) for key in "12"] == [(0.5, None), (0.75, "2031-05-02T00:00:00Z")]


def test_googles_api_bids_in_micros(init):
    record = {"id": 1, "campaign": "c", "ad_group": {"status": "PAUSED", "cpc_bid_micros": 250_000}}
    (ad,) = init(ads=lines(record)).values()
    assert (ad["status"], ad["bid"]) == ("paused", 0.25)


def test_a_product_feed(init):
    ads = init(
        ads="id;Availability;status;visibility;expiration_date;availability_date\n"
        "a;in_stock;active;published;2031-01-01T10:00+01:00;\nb;preorder;;;;2031-01-01\n"
        "c;out_of_stock;active;published;;\nd;in stock;archived;published;;\ne;in stock;active;staging;;\n"
        "f;discontinued;active;published;;\n"
    )
    assert running(ads) == ["a", "b"]
    assert ads["a"]["ends_at"] == "2031-01-01T09:00:00Z"


@pytest.mark.parametrize(
    ("name", "cells", "key", "values"),
    [
        ("IsHidden", ("false", "true"), "status", ["active", "paused"]),
        ("is_active", ("1", "0"), "status", ["active", "paused"]),
        ("out_of_stock", ("no", "yes"), "status", ["active", "paused"]),
        ("isSoldOut", ("N", "Y"), "status", ["active", "paused"]),
        ("state", ("live", "archived"), "status", ["active", "paused"]),
        ("Zustand", ("aktiv", "pausiert"), "status", ["active", "paused"]),
        ("review_status", ("approved", "rejected"), "status", ["active", "paused"]),
        ("max_cpc", ("0.5", "2"), "bid", [0.5, 2]),
        ("Bid amount", ("$0.50", "$2.00"), "bid", [0.5, 2]),
        ("valid_until", ("2030-01-01", "NULL"), "ends_at", ["2030-01-02T00:00:00Z", None]),
        ("deleted_at", ("", str(T)), "ends_at", [None, "2026-01-01T00:00:00Z"]),
        ("flightStart", ("2030-01-01", ""), "starts_at", ["2030-01-01T00:00:00Z", None]),
    ],
)
def test_a_like_column_stops_and_the_flag_that_is_named_settles_it(init, name, cells, key, values):
    text = f"ad_id,{name}\na,{cells[0]}\nb,{cells[1]}\n"
    message = init(ads=text)
    assert repr(name) in message and "--ignore" in message
    assert [ad[key] for ad in init(*advised(message), ads=text).values()] == values


@pytest.mark.parametrize(
    ("flags", "status", "fields"),
    [
        (("--column", "IsHidden=status"), "paused", {}),
        (("--column", "ishidden=field"), "active", {"IsHidden": "true"}),
        (("--ignore", "IsHidden"), "active", {}),
    ],
)
def test_ways_to_settle_a_column(init, flags, status, fields):
    (ad,) = init(*flags, ads="id,IsHidden\na,true\n").values()
    assert (ad["status"], ad["fields"]) == (status, fields)


def test_columns_that_decide_nothing_do_not_stop(init):
    header = "id,state,stock,release_date,bid,avg_cpc,to,hidden_gems,marital_status,end_use"
    assert running(init(ads=f"{header}\na,CA,0,2020-01-01,1,0.2,Rome,1,single,home\nb,NY,7,,1,,Oslo,0,wed,work\n")) == [
        "a",
        "b",
    ]


def test_an_exported_field_stays_a_field(init):
    assert running(init(ads=lines({"id": "a", "fields": {"availability": "out of stock", "hidden": True}}))) == ["a"]


@pytest.mark.parametrize(
    ("flags", "text", "words"),
    [
        ((), "id,status\na,Active\nb,sleepy\n", "line 3, column status"),
        ((), "id,status\na,1\n", '--column "status=active"'),
        (("--column", "gesperrt=status"), "id,gesperrt\na,ja\n", '--column "gesperrt=paused"'),
        (("--column", "nothing=bid"), "id\na\n", "--column names 'nothing'"),
        (("--column", "x=y"), "id,x,y\na,1,2\n", "as another column is called"),
        ((), "id,x\nNULL,1\n", "line 2, column id: 'NULL' stands for no id"),
    ],
)
def test_ads_that_cannot_be_read(init, flags, text, words):
    assert words in init(*flags, ads=text)


def test_a_source_that_gains_or_loses_a_deciding_column(init, tmp_path):
    init(ads="id,Ad state,Campaign state\na,paused,enabled\nb,enabled,enabled\n")
    (tmp_path / "ads").write_text("id,Campaign state\na,enabled\nb,enabled\n")
    with pytest.raises(RejectedError, match="no longer has 'Ad state'"):
        resync(tmp_path / "w")
    (tmp_path / "ads").write_text("id,Ad state,Campaign state,is_deleted\na,paused,enabled,0\nb,enabled,enabled,1\n")
    with pytest.raises(InputError, match=r"'is_deleted' may decide whether an ad runs.*columns\.rename"):
        resync(tmp_path / "w")


def test_settings_that_call_a_column_a_field_keep_it_one(init, tmp_path, capsys):
    init(ads="id\na\n")
    settings = tmp_path / "w" / "adframe.toml"
    settings.write_text(settings.read_text() + '[fields."Ad state"]\nrole = "ad"\n')
    (tmp_path / "ads").write_text("id,Ad state\na,paused\n")
    resync(tmp_path / "w")
    with pytest.raises(SystemExit):
        main(["ads", "export", str(tmp_path / "w")])
    assert json.loads(capsys.readouterr().out)["fields"] == {"Ad state": "paused"}


def test_new_names_hold_in_every_table_and_meanings_in_the_ads_alone(init, tmp_path):
    ads = init(
        *("--column", "Artikel=ad_id,Kunde=user_id", "--column", "state=status", "--column", "Firma, Name=advertiser"),
        ads='Artikel,state,"Firma, Name"\na,paused,acme\n',
        users="Kunde,state\nu,CA\n",
        events="Kunde,Artikel\nu,a\n",
    )
    assert (ads["a"]["status"], ads["a"]["advertiser"]) == ("paused", "acme")
    with opened(tmp_path / "w") as workspace:
        user = look_up_users(workspace.database, ["u"])["u"]
    assert (user.fields, list(user.history)) == ({"state": "CA"}, ["a"])


def test_a_joined_logs_status(init):
    log = f"user_id,ad_id,time,Ad state\nu,a,{T},enabled\nu,b,{T},enabled\nu,a,{T + 1},paused\n"
    assert running(init("--ad-columns", "Ad state", events=log)) == ["b"]


@pytest.mark.parametrize("word", ["NA", "NULL", r"\N", "--", "nan"])
def test_words_for_nothing(init, tmp_path, word):
    ads = init(
        ads=f"id,advertiser,campaign,ends_at,targeting,market\na,{word},{word},{word},{word},NA\n",
        users="user_id,country\nu,NA\n",
        events=f"user_id,ad_id,label,time\n{word},a,1,2026-01-01\nu,a,-1,{word}\n",
    )
    assert [ads["a"][key] for key in ("advertiser", "campaign", "ends_at", "targeting")] == [None] * 4
    assert ads["a"]["fields"] == {"market": "NA"}
    assert [list(row.values()) for row in events_of(tmp_path / "w").to_pylist()] == [
        [None, "a", 1, T],
        ["u", "a", 0, None],
    ]
    with opened(tmp_path / "w") as workspace:
        assert {key: user.fields for key, user in look_up_users(workspace.database, ["u", word]).items()} == {
            "u": {"country": "NA"}
        }


@pytest.mark.parametrize(
    ("name", "cells", "labels"),
    [
        ("action", ("View", "view", "Click"), [0, 0, 1]),
        ("what", ("impression", "click", "impression"), [0, 1, 0]),
        ("kind", ("Banner impression", "ad_click", "banner impression."), [0, 1, 0]),
        ("outcome", ("skipped", "clicked", "skipped"), [0, 1, 0]),
        ("Stars", ("4.0", "3.5", "5"), [1, 0, 1]),
        ("clicked_at", ("NULL", "2026-01-01 10:00", ""), [0, 1, 0]),
        ("click_ts", ("0", "0", str(T)), [0, 0, 1]),
        ("geklickt", ("ja", "nein", "nein"), [1, 0, 0]),
    ],
)
def test_a_column_that_may_tell_the_clicks_stops_and_its_flags_settle_it(init, tmp_path, name, cells, labels):
    text = f"user_id,ad_id,{name}\n" + "".join(f"u,a{row},{cell}\n" for row, cell in enumerate(cells))
    message = init(events=text)
    assert repr(name) in message
    init(*advised(message), events=text)
    assert events_of(tmp_path / "w")[name].to_pylist() == labels


@pytest.mark.parametrize(
    ("flags", "source", "text", "words"),
    [
        (("--label", "e", "--click-values", "clik"), "events", "e\nu,a,click\n", "fits no row"),
        (("--label", "e", "--click-values", ">=4"), "events", "e\nu,a,4\nu,b,good\n", "line 3, column e"),
        (("--label", "e", "--click-values", "=>4"), "events", "e\nu,a,4\n", "a comparison such as"),
        (("--label", "rating"), "events", "rating\nu,a,4\n", "--click-values"),
        ((), "events", "click,event\nu,a,0,impression\nu,a,1,click\n", "'event' gives clicks rows of their own"),
        ((), "interactions", "event\nu,a,buy\nu,b,impression\n", "line 3: the column event"),
        ((), "events", "click,impressions\nu,a,1,3\n", '--column "impressions=impressions"'),
        ((), "events", "clicks,impressions\nu,a,0,3\nu,a,1,NA\n", "line 3, column impressions: the row has clicks"),
        (
            ("--click-values", "click", "--column", "n=repeats"),
            "events",
            "event,n\nu,a,imp,9\nu,a,click,2\n",
            "two columns",
        ),
        ((), "events", "impressions\nu,a,3\n", "name the count of clicks"),
        ((), "events", "clicks,impressions\nu,a,1,3\nu,a,1,2.5\n", "line 3, column impressions"),
    ],
)
def test_logs_that_cannot_be_read(init, flags, source, text, words):
    assert words in init(*flags, **{source: f"user_id,ad_id,{text}"})


@pytest.mark.parametrize("order", ["time", "clicks first", "shuffled"])
def test_a_click_joins_its_impression_wherever_their_rows_are(init, tmp_path, monkeypatch, order):
    monkeypatch.setattr(reading, "read_batches", lambda *given, **named: read_batches(*given, rows=37, **named))
    random, rows, expected = np.random.default_rng(0), [], []
    for time in range(T, T + 200 * 100, 100):
        user, ad, slot, clicked = (
            f"u{random.integers(4)}",
            f"a{random.integers(4)}",
            f"s{time % 3}",
            random.random() < 0.3,
        )
        expected.append((time, user, ad, clicked, slot))
        after = ["click", *random.choice(["click", "purchase", "close"], random.integers(3))] if clicked else []
        rows.append(f"{time},{user},{ad},impression,{slot}\n")
        rows += [f"{time + delay},{user},{ad},{kind},\n" for delay, kind in enumerate(after)]
    rows.append(f"{T + 10**5},u9,a0,click,\n")  # its impression was lost
    expected.append((T + 10**5, "u9", "a0", True, None))
    rows = {"time": rows, "clicks first": sorted(rows, key=lambda row: "impression" in row)}.get(
        order
    ) or random.permutation(rows)
    init("--label", "type", "--click-values", "click,purchase", events="time,user_id,ad_id,type,slot\n" + "".join(rows))
    assert sorted(tuple(row.values()) for row in events_of(tmp_path / "w").to_pylist()) == expected
    with opened(tmp_path / "w") as workspace:
        history = list(look_up_users(workspace.database, ["u1"])["u1"].history)
    assert history == [ad for _, user, ad, clicked, _ in expected if clicked and user == "u1"]


def test_an_impressions_id_decides_which_one_was_clicked(init, tmp_path):
    log = "user_id,ad_id,impression_id,event\nu,a,1,imp\nu,a,2,imp\nv,a,3,imp\nu,a,1,click\n,a,3,click\n"
    init("--click-values", "click", events=log)
    assert outcomes(tmp_path / "w", "event") == [("u", "a", 1), ("u", "a", 0), ("v", "a", 1)]


@pytest.mark.parametrize(
    ("values", "no", "yes"), [(">3", "2", "4"), ("4,5", "2", "4"), ("clicked", "ignored", "clicked")]
)
def test_an_outcome_is_joined_to_nothing(init, tmp_path, values, no, yes):
    init("--label", "r", "--click-values", values, events=f"user_id,ad_id,r\nu,a,{no}\nu,a,{yes}\n")
    assert outcomes(tmp_path / "w", "r") == [("u", "a", 0), ("u", "a", 1)]


def test_a_label_may_share_its_name_with_a_column_of_the_ads_and_users(init, tmp_path):
    files = {"ads": "id,rating\na,4.5\nb,3.1\n", "users": "id,rating\nu,gold\n"}
    files["events"] = "user_id,ad_id,rating\nu,a,5\nv,a,2\nu,b,1\n"
    assert init(*advised(init(**files)), **files)["a"]["fields"] == {"rating": "4.5"}
    assert outcomes(tmp_path / "w", "rating") == [("u", "a", 1), ("v", "a", 0), ("u", "b", 0)]


def test_impressions_that_a_log_of_clicks_gains_stop_it(init, tmp_path):
    init(events="user_id,ad_id,event_type,is_mobile\nu,a,click,1\nu,b,click,0\n")
    (tmp_path / "events").write_text("user_id,ad_id,event_type\nu,a,click\nu,b,click\nu,a,impression\n")
    with pytest.raises(InputError, match=r"line 4: the column event_type.*columns\.click_values"):
        resync(tmp_path / "w")


@pytest.mark.parametrize(
    ("flags", "shown", "clicks"),
    [((), "Impr.", "Clicks"), ((), "views", "click_count"), (("--label", "k", "--column", "n=impressions"), "n", "k")],
)
def test_counted_rows_are_the_showings_that_they_count(init, tmp_path, monkeypatch, flags, shown, clicks):
    monkeypatch.setattr(counted, "_ROWS", 500)
    init(*flags, events=f'user_id,ad_id,{shown},{clicks},CTR\nu,a,"1,200",31,0.03\nu,b,0,0,0\nv,a,951,,0\nv,b,2,2,1\n')
    assert Counter(outcomes(tmp_path / "w", clicks)) == {
        ("u", "a", 1): 31,
        ("u", "a", 0): 1169,
        ("v", "a", 0): 951,
        ("v", "b", 1): 2,
    }
    assert events_of(tmp_path / "w").column_names == ["user_id", "ad_id", clicks]


def test_rows_that_were_grouped_with_their_label(init, tmp_path):
    log = "user_id,ad_id,click,count\nu,a,0,97\nu,a,1,3\n"
    init(*advised(init(events=log)), events=log)
    assert Counter(outcomes(tmp_path / "w", "click")) == {("u", "a", 0): 97, ("u", "a", 1): 3}


def test_huge_counts_are_thinned_and_keep_their_rates(init, tmp_path, monkeypatch):
    monkeypatch.setattr(counted, "MOST_SHOWINGS", 100_000)
    report = {
        "user_id": ["u", "u"],
        "ad_id": ["a", "b"],
        "impressions": [3 * 10**10, 10**10],
        "clicks": [6 * 10**8, 10**9],
    }
    pyarrow.parquet.write_table(pa.table(report), tmp_path / "report")
    init(events=(tmp_path / "report").read_bytes())
    warnings = []
    rates = (
        events_of(tmp_path / "w", warnings.append)
        .group_by("ad_id")
        .aggregate([("clicks", "mean"), ("clicks", "count")])
        .sort_by("ad_id")
    )
    assert rates["clicks_mean"].to_pylist() == pytest.approx([0.02, 0.1], rel=0.08)
    assert rates["clicks_count"].to_pylist() == pytest.approx([75_000, 25_000], rel=0.03)
    assert "40,000,000,000 impressions" in warnings[0]


@pytest.mark.parametrize(
    ("flags", "name", "cell"),
    [
        ((), "impressions", "N1-0 N22-1"),
        (("--ad-id", "impressions"), "impressions", "N1-0 N22-1"),
        ((), "ad_id", "a1|a22|a3"),
        ((), "item_id", "\"['x', 'y']\""),
        ((), "shown_ads", "17 4 230"),
    ],
)
def test_packed_impressions_stop(init, flags, name, cell):
    assert f"line 2, column {name}" in (message := init(*flags, events=f"user_id,{name}\nu,{cell}\n"))
    assert "packs several ads" in message


def test_ids_with_parts_are_not_packed(init):
    assert len(init(events="user_id,ad_id\nu,Blue Lamp\nu,sku7|red\nu,Apollo 13\n")) == 3


def test_the_manuals_recipes(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for language, code in blocks("data.md", "Recipes"):
        if language != "sh":
            (tmp_path / {"tsv": "feed.tsv", "csv": "log.csv"}[language]).write_text(code)
        for command in commands(code) if language == "sh" else ():
            with pytest.raises(SystemExit) as exit:
                main(shlex.split(command)[1:])
            assert not exit.value.code
    ads = {ad["id"]: ad for ad in (json.loads(line) for line in capsys.readouterr().out.splitlines() if line[0] == "{")}
    assert [(ad["status"], ad["bid"], ad["ends_at"]) for ad in ads.values()] == [
        ("active", 0.4, "2031-01-01T00:00:00Z"),
        ("paused", 0.25, None),
    ]
    assert outcomes(tmp_path / "site", "event_type") == [("u1", "a1", 1), ("u1", "a2", 0)]


def test_the_reference_inputs(init, reference_data, tmp_path):
    folder = reference_data / "failing"
    log = (folder / "event-type-column" / "events.csv").read_bytes()
    init(*advised(init(events=log)), events=log)
    assert Counter(events_of(tmp_path / "w")["event_type"].to_pylist()) == {0: 562, 1: 38}
