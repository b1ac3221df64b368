"""A week that starts from purchases alone, through the real engine, ledger, nightly training and gates."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from app.creation import Hints, create_workspace
from app.http.bodies import Recommend
from app.http.responses import answer_json
from app.settings import load_settings, open_workspace
from benchmarks.funnel.markets import DEVICES, Market, Shape
from index.config import Sources
from index.delivery.events import check_event
from index.delivery.ledger import record, token_key
from index.delivery.tokens import Occasion, Tokens
from index.engine.replica import Replica
from index.engine.timings import Timings
from index.query.users import stored_users, with_stored_user
from index.rebuild import Job
from index.workspace import Workspace
from kernels.device import CPU
from towers.progress import silent
from towers.tables import ReadOptions

_SLOTS = 4
_SHAPE = Shape(
    500, 1_000, 10, 30, skew=0.7, profile=0.5, attributes=0.5, taste=1.3, loyalty=1.3, devices=3, impressions=60_000
)
_NOTICED = np.arange(1, _SLOTS + 1) ** -0.6
_DAYS, _HOURS, _HOUR = 7, 24, 3_600
_CLICK_DELAY = 30


def measure(folder: Path, requests: int, seed: int) -> Iterator[dict[str, Any]]:
    """A row for each day. `requests` come in each hour."""
    market, random = Market(_SHAPE, seed), np.random.default_rng(seed)
    with _workspace(folder, market) as workspace:
        job = Job(workspace, CPU, silent, lambda message: None)
        job.train()
        workspace.lifecycle.start_with(job.build().id)
        replica, start = Replica(workspace, CPU), int(market.log["time"].max()) + _HOUR
        for day in range(_DAYS):
            hours = range(start + day * _HOURS * _HOUR, start + (day + 1) * _HOURS * _HOUR, _HOUR)
            sums = sum(_hour(replica, market, random.choice(market.log["user"], requests), at, random) for at in hours)
            value, true, predicted, calibrated = np.divide(sums, _HOURS * requests).tolist()
            row = {"seed": seed, "day": day + 1, "true value per request": value, "predicted/true": predicted / true}
            row |= {"calibrated": bool(calibrated)}
            if day + 1 < _DAYS:
                manifest = job.refresh(train=True)
                row["failed gates"] = " ".join(gate.gate for gate in manifest.gates if not gate.passed)
                if manifest.accepted:
                    replica.swap(manifest.id)
            yield row


def _workspace(folder: Path, market: Market) -> Workspace:
    """The earlier system's clicks stand for purchases. Its impressions are not given."""
    market.write(folder)
    bought = np.stack([market.log[name] for name in ("user", "ad", "time")], 1)[market.log["click"] > 0]
    lines = (f"u{user},a{ad},{time}\n" for user, ad, time in bought)
    (folder / "interactions.csv").write_text("user_id,ad_id,time\n" + "".join(lines))
    sources = Sources.model_validate({name: str(folder / f"{name}.csv") for name in ("ads", "users", "interactions")})
    root = folder / "workspace"
    create_workspace(root, sources, Hints(), ReadOptions(), silent, lambda message: None)
    return open_workspace(root, load_settings(root, {"fields": {"device": {"role": "context"}}}))


def _hour(replica: Replica, market: Market, users: np.ndarray, at: int, random: np.random.Generator) -> np.ndarray:
    """Serve these users, and send their events. Gives the sums of true value, true and predicted clicks, and
    calibrated answers."""
    workspace, devices = replica.workspace, random.integers(len(DEVICES), size=len(users))
    tokens, sums = Tokens(token_key(workspace.database)), np.zeros(4)
    sent = [{"user_id": f"u{user}", "device": DEVICES[device]} for user, device in zip(users, devices, strict=True)]
    events = []
    for user, device, fields, answer in zip(users, devices, sent, _answers(replica, tokens, sent), strict=True):
        ads = np.array([int(ad["id"][1:]) for ad in answer["ads"]])
        rates = market.rates(user, ads, device) * _NOTICED
        sums += rates @ market.bids[ads], rates.sum(), sum(ad["ctr"] for ad in answer["ads"]), answer["calibrated"]
        # The engine's tokens bear today's time, so they are issued again with that of the simulation.
        carried = orjson.loads(tokens.open(answer["ads"][0]["token"])[2].fields)
        occasion = Occasion(
            at + int(random.integers(_HOUR)), answer["generation"], "default", fields["user_id"], carried
        )
        issued = tokens.issue(occasion, [(ad["id"], "", "", ad["ctr"], ad["price"]) for ad in answer["ads"]])
        for token, clicked in zip(issued, random.random(_SLOTS) < rates, strict=True):
            events.append({"type": "impression", "token": token, "time": float(occasion.time)})
            if clicked:
                events.append({"type": "click", "token": token, "time": float(occasion.time + _CLICK_DELAY)})
    now = float(at + _HOUR + _CLICK_DELAY)
    checked = [check_event(event, tokens, workspace.config.delivery, now) for event in events]
    with workspace.database.write() as connection:
        record(connection, checked, now, workspace.config.training.history_length)
    return sums


def _answers(replica: Replica, tokens: Tokens, users: Sequence[dict[str, str]]) -> list[dict[str, Any]]:
    generation = replica.arms.active
    columns = generation.key_columns
    queries = [Recommend.parse(orjson.dumps({"user": user, "k": _SLOTS})).query() for user in users]
    stored = stored_users(replica.workspace.database, {user["user_id"] for user in users})
    known = [with_stored_user(query, stored, columns) for query in queries]
    results = replica.launch(generation, known, Timings()).collect()
    return [
        orjson.loads(answer_json(query, result, None, "", tokens, columns))
        for query, result in zip(queries, results, strict=True)
    ]
