import asyncio
import socket

import uvicorn

from app.front import accepting
from app.front.main import SERVER_OPTIONS


async def answer(scope, receive, send):
    await send({"type": "http.response.start", "status": 204})
    await send({"type": "http.response.body"})


async def ask_over_a_pool(address, size):
    pool = [await asyncio.open_connection(*address) for _ in range(size)]
    for reader, writer in pool:
        writer.write(b"GET / HTTP/1.1\r\nHost: pool\r\n\r\n")
        assert (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 204")
    for _, writer in pool:
        writer.close()
        await writer.wait_closed()


def test_the_others_get_a_turn_after_each_connection_of_a_pool_also_once_a_larger_pool_has_closed(monkeypatch):
    turns, sleep = [], asyncio.sleep

    async def counted_sleep(seconds):
        turns.append(seconds == accepting._TURN_SECONDS)
        await sleep(seconds)

    async def turns_given(sizes):
        listener, counts = socket.create_server(("127.0.0.1", 0)), []
        server = accepting.FairServer(uvicorn.Config(answer, lifespan="off", **SERVER_OPTIONS), listener)
        serving = asyncio.create_task(server.serve(sockets=[]))
        for size in sizes:
            turns.clear()
            await ask_over_a_pool(listener.getsockname(), size)
            while server.server_state.connections:
                await sleep(0.01)
            await sleep(accepting._LATELY_SECONDS)
            counts.append(sum(turns))
        server.should_exit = True
        await serving
        return counts

    monkeypatch.setattr(asyncio, "sleep", counted_sleep)
    assert asyncio.run(turns_given([40, 10])) == [40, 10]
