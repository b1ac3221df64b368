import numpy as np
import pytest
import torch

from tests.towers.logs import log_of, taste_events
from towers.log.clicks import Joiner, read_clicks
from towers.progress import silent
from towers.retrieval.examples import Examples
from towers.stack import sequence_batches
from towers.stack.sequence import OTHER, WIDTH, Body, Reader, packed_mix
from towers.stack.sequence_batches import Stream
from towers.stack.slots import fit_widths

LENGTH = 8


@pytest.fixture
def streamed(device, monkeypatch):
    """The stream of a log with repeats and shared times, whose users' last two clicks are held out."""
    monkeypatch.setattr(sequence_batches, "NEGATIVES", 12)
    events = taste_events(users=24, ads=40)
    events = events.set_column(3, "time", [events["time"].to_numpy() // 72_000]).take(np.r_[:720, :200])
    joiner = Joiner(log_of(events, ads=40))
    clicks = read_clicks(joiner, silent)
    ends = np.maximum(clicks.offsets[1:] - 2, clicks.offsets[:-1])
    inputs = Examples.before(joiner, clicks, ends, 1000).inputs
    return Stream(clicks, ends, inputs, fit_widths(inputs), LENGTH, device), clicks, ends


def test_a_target_is_foretold_from_strictly_earlier_clicks_against_ads_new_to_its_user(streamed, device):
    stream, clicks, ends = streamed
    owners, places, lasts = clicks.owners(), stream.places[clicks.ads], range(len(clicks.ads) + LENGTH - 1)
    windows = stream.windows(torch.tensor(lasts, device=device))
    negatives = stream.negatives.draw(0.3)[0]
    barred, checked = stream.barred(windows, negatives, slice(None)).view(len(lasts), LENGTH, -1).tolist(), set()
    for kind, marks in (("visible", windows.visible), ("held", windows.held)):
        for last, column in marks.nonzero().tolist():
            target, source = last - LENGTH + column + 1, last - LENGTH + int(windows.sources[last, column])
            earlier = np.flatnonzero((owners == owners[target]) & (clicks.times < clicks.times[target]))
            assert source == earlier[-1]
            assert (target < ends[owners[target]]) == (kind == "visible")
            assert barred[last][column] == [ad in (*places[earlier], places[target]) for ad in negatives.tolist()]
            checked.add(target)
    later = clicks.times > clicks.times[clicks.offsets[owners]]
    assert checked == set(np.flatnonzero(later & (places != OTHER)))


def test_negatives_are_distinct_and_come_as_often_as_stated(streamed, device):
    stream = streamed[0]
    draws = [stream.negatives.draw(offset) for offset in (torch.arange(400, device=device) + 0.5) / 400]
    assert all(len(ads.unique()) == 12 for ads, _ in draws)
    ads, log_chances = map(torch.cat, zip(*draws, strict=True))
    np.testing.assert_allclose((ads.bincount()[ads] / 400).cpu(), log_chances.exp().cpu(), atol=0.005)


def test_a_served_history_is_read_as_a_packed_one_was_in_training():
    torch.manual_seed(0)
    body, clicked = Body(LENGTH).eval(), torch.randn(20, WIDTH)
    reader = Reader(body, torch.zeros(1, WIDTH + 1), clicked, torch.zeros(1))
    ads, owners = torch.arange(2, 10), torch.tensor([0, 0, 0, 1, 2, 2, 2, 2])
    with torch.no_grad():
        packed = body(clicked[ads][None], packed_mix(owners[None]))[0]
        own = [ads[: last + 1][owners[: last + 1] == owners[last]] for last in range(LENGTH)]
        served = reader(torch.stack([torch.nn.functional.pad(each, (LENGTH - len(each), 0)) for each in own]))
    np.testing.assert_allclose(served, packed, atol=1e-5)
