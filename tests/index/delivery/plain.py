"""The reference that the ledger is compared with."""

from collections import Counter, defaultdict
from datetime import UTC, datetime
from types import SimpleNamespace
from zoneinfo import ZoneInfo

DAY, CAP, WINDOW = 86_400, 3, 7_200
ZONES = {"berlin": "Europe/Berlin", "delhi": "Asia/Kolkata"}


class PlainLedger:
    """A list of what counted. Every figure is worked out from it afresh."""

    def __init__(self):
        self.counted, self.erased = [], set()
        self.budgets = dict.fromkeys(ZONES, (None, None))

    def take(self, sent, ad, now):
        kind = sent["type"]
        if kind != "interaction" and sent["token"] != ad.token:
            return "bad_token"
        if kind != "interaction" and now - ad.time > (3 * DAY if kind == "conversion" else DAY):
            return "expired"
        key = sent.get("id", ad.token)
        if any((one.kind, one.key) == (kind, key) for one in self.counted):
            return False
        time = min(max(sent.get("time", now), 0 if kind == "interaction" else ad.time), now)
        event = SimpleNamespace(kind=kind, key=key, ad=ad, time=time, position=sent.get("position"), spend=0)
        event.user = sent.get("user_id", ad.user)
        if kind == "click":
            event.spend = min([ad.price, *self.left(ad.campaign, time)])
        self.counted.append(event)
        return True

    def left(self, campaign, time):
        if campaign:
            clicks = [one for one in self.counted if one.ad.campaign == campaign]
            that_day = [one for one in clicks if self.date(campaign, one.time) == self.date(campaign, time)]
            for budget, billed in zip(self.budgets[campaign], (that_day, clicks), strict=True):
                if budget is not None:
                    yield max(0, budget - sum(one.spend for one in billed))

    def date(self, campaign, time):
        return datetime.fromtimestamp(time, ZoneInfo(ZONES[campaign])).date()

    def by_token(self):
        events = defaultdict(list)
        for one in self.counted:
            if one.kind in ("impression", "click"):
                events[one.key].append(one)
        return events.values()

    def sums(self):
        """By campaign, generation and hour; and those of impressions and clicks by position."""
        sums, positions = defaultdict(Counter), defaultdict(Counter)

        def add(event, position=None, **figures):
            hour = datetime.fromtimestamp(event.time, UTC).strftime("%Y-%m-%dT%H:00:00Z")
            sums[event.ad.campaign or None, event.ad.generation, hour].update(figures)
            if position:
                positions[position].update(figures)

        for own in self.by_token():
            ad, impression_first = own[0].ad, sorted(own, key=lambda one: one.kind == "click")
            told = [one.position for one in impression_first[: 1 if own[0].kind == "impression" else 2]]
            position = next(filter(None, told), ad.rank)
            add(own[0], position, impressions=1, predicted_clicks=1e6 * ad.ctr)
            for click in (one for one in own if one.kind == "click"):
                add(click, position, clicks=1, spend=click.spend, unbilled=ad.price - click.spend)
        for one in self.counted:
            if one.kind == "conversion":
                add(one, conversions=1, conversion_value=100_000 * one.key)
        return sums, positions

    def history(self, user):
        own = [one for one in self.counted if one.user == user and one.kind in ("click", "interaction")]
        return [] if user in self.erased else [(one.ad.id, one.time) for one in sorted(own, key=lambda one: one.time)]

    def impressions_left(self, user, now):
        firsts = [own[0] for own in self.by_token() if own[0].ad.campaign == "berlin" and own[0].user == user]
        return CAP if user in self.erased else max(0, CAP - sum(one.time > now - WINDOW for one in firsts))


def whole_numbers(row, names):
    """With money and predicted clicks in millionths."""
    return Counter({name: round(row[name] * (1 if type(row[name]) is int else 1e6)) for name in names})
