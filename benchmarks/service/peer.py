"""The peer: the same job written plainly and well, with the same weights and encoders. Also the empty route.

An eager user tower, a half-precision product (float32 on a CPU), a sparse product, rule masks as tensor operations,
`topk`, and an eager ranker. Its route is `async`, so that no request changes threads.
"""

import sys
import warnings
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import scipy.sparse
import torch
import uvicorn
from fastapi import FastAPI, Request, Response
from pydantic import BaseModel

from app.front.main import SERVER_OPTIONS
from benchmarks.service.workload import ELIGIBLE, ad_bids, ad_table
from benchmarks.targeting_rules import LISTED, RANGED, make_rules
from towers.ranker import HISTORY, Ranker
from towers.retrieval import RetrievalModel
from towers.retrieval.bags import Bags
from towers.retrieval.crosses import Histories, tally
from towers.retrieval.network import POOLS
from towers.retrieval.operands import gate_blocks, pool_bags
from towers.schema import User

_MODELS = "generations/g000001"
_LONGEST_LIST = 6


class Body(BaseModel):
    user: dict[str, Any]
    k: int
    candidates: int


def prepare_peer(root: Path, size: int) -> None:
    """The ads as arrays, with a dense column for each part of each field's test."""
    ads = ad_table(size)
    vectors, matrix = RetrievalModel.load(root / _MODELS / "retrieval").embed_ads(ads)
    ids, numbers = Ranker.load(root / _MODELS / "rankers/default").encode_ads(ads)
    arrays: dict[str, np.ndarray] = {
        field: np.full((size, _LONGEST_LIST if field in LISTED else 2), -1, np.int32) for field in LISTED | RANGED
    }
    negated = {field: np.ones(size, bool) for field in arrays}  # so that a field with no test passes
    for row, text in enumerate(make_rules(size, ELIGIBLE).to_pylist()):
        for clause in orjson.loads(text)["all"]:
            test = clause.get("not", clause)
            values = [int(value[1:]) for value in test["in"]] if "in" in test else (test["gte"], test["lt"])
            arrays[test["field"]][row, : len(values)], negated[test["field"]][row] = values, "not" in clause
    arrays |= {f"not {field}": flags for field, flags in negated.items()}
    arrays |= {"vectors": vectors, "ids": ids, "numbers": numbers, "bids": ad_bids(size)}
    np.savez(root / "peer.npz", allow_pickle=False, **arrays)
    scipy.sparse.save_npz(root / "peer-matrix.npz", matrix.astype(np.float32), compressed=False)


class Peer:
    def __init__(self, root: Path, device: torch.device) -> None:
        self._device, self._model = device, RetrievalModel.load(root / _MODELS / "retrieval")
        self._ranker = Ranker.load(root / _MODELS / "rankers/default")
        self._network, self._module = self._model.network.to(device), self._ranker.module.to(device)
        self._ads = {name: self._send(array) for name, array in np.load(root / "peer.npz").items()}
        self._ads |= {field: self._ads[field].T.contiguous() for field in LISTED | RANGED}
        self._ads["log bids"] = self._ads["bids"].log().float()
        matrix = scipy.sparse.load_npz(root / "peer-matrix.npz")
        self._places = np.arange(1, matrix.shape[1] + 1, dtype=np.int32)
        self._columns = matrix.tocsc() if device.type == "cpu" else None  # SciPy's best form there
        with warnings.catch_warnings(action="ignore"):
            starts, columns = (self._send(part).int() for part in (matrix.indptr, matrix.indices))
            self._matrix = torch.sparse_csr_tensor(starts, columns, self._send(matrix.data), matrix.shape)
        self._vectors = self._ads.pop("vectors").to(torch.float32 if device.type == "cpu" else torch.float16)

    @torch.inference_mode()
    def recommend(self, body: Body) -> list[dict[str, Any]]:
        entries = body.user.pop(HISTORY)
        times = [datetime.fromisoformat(entry["time"]).timestamp() for entry in entries]
        user, ads = User(body.user, [entry["ad"] for entry in entries], times), self._ads
        scores = (self._scores(user) + ads["log bids"]).masked_fill_(~self._eligible(body.user), -torch.inf)
        scores, rows = scores.topk(body.candidates)
        shared = (self._send(array).expand(len(rows), -1) for array in self._ranker.encode_users([user]))
        ctr = self._module(*shared, ads["ids"][rows], ads["numbers"][rows])
        values, best = (ctr * ads["bids"][rows]).masked_fill_(scores.isinf(), -1).topk(body.k)
        table = torch.stack([rows[best], values, ctr[best], ads["bids"][rows[best]], scores[best]], 1).tolist()
        return [
            {"id": str(int(row)), "value": value, "ctr": ctr, "bid": bid, "score": score}
            for row, value, ctr, bid, score in table
        ]

    def _scores(self, user: User) -> torch.Tensor:
        inputs, clicks = self._model.inputs, len(user.history)
        ads = inputs.features.names.find([f"{self._model.ad_id}={ad}" for ad in user.history])
        spans = (np.array([value]) for value in (0, clicks, np.nan, inputs.longest_pause))
        tallies = tally(Histories(ads, np.array(user.times), *spans), inputs.links)
        ids = self._send(inputs.encoder.encode_records([user.fields]).ids)
        pool_rows, bags, shares = map(self._send, pool_bags(tallies, inputs))
        vector = self._network.embed_users(ids, Bags(pool_rows, bags, shares, POOLS))[0]
        kinds, rows, cells, counts = gate_blocks(tallies, inputs, self._places)
        weights = self._network.weigh(self._send(kinds), self._send(rows), self._send(counts)).flatten()
        cells = cells.ravel()
        products = self._vectors @ vector.to(self._vectors.dtype)
        if self._columns is not None:
            kept = cells > 0
            return products + torch.from_numpy(self._columns[:, cells[kept] - 1] @ weights.numpy()[kept])
        dense = weights.new_zeros(len(self._places) + 1).index_put_((self._send(cells - 1),), weights)
        return products + self._matrix @ dense[:-1]

    def _eligible(self, user: dict[str, Any]) -> torch.Tensor:
        ads = self._ads
        mask = torch.ones(len(self._vectors), dtype=torch.bool, device=self._device)
        for field in LISTED:
            mask &= (ads[field] == int(user[field][1:])).any(0) ^ ads[f"not {field}"]
        for field in RANGED:
            mask &= ((ads[field][0] <= user[field]) & (ads[field][1] > user[field])) ^ ads[f"not {field}"]
        return mask

    def _send(self, array: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(array).to(self._device)


def serve(port: int, peer: Peer | None) -> None:
    application = FastAPI()

    @application.post("/empty/{size}")
    async def empty(request: Request) -> Response:
        await request.body()
        return Response(b" " * int(request.path_params["size"]), media_type="application/json")

    @application.post("/parsed")
    async def parsed(request: Request) -> None:
        orjson.loads(await request.body())

    @application.post("/v1/recommend")
    async def recommend(body: Body) -> Response:
        return Response(orjson.dumps({"ads": peer.recommend(body) if peer else []}), media_type="application/json")

    @application.get("/readyz")
    async def ready() -> None:
        pass

    uvicorn.run(application, host="127.0.0.1", port=port, http="zttp", **SERVER_OPTIONS)


if __name__ == "__main__":
    serve(int(sys.argv[1]), Peer(Path(sys.argv[2]), torch.device(sys.argv[3])) if sys.argv[2:] else None)
