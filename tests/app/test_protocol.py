import asyncio

from app.http.protocol import _JoiningTransport


class Recording:
    def __init__(self):
        self.calls = []
        self.write, self.close = self.calls.append, lambda: self.calls.append("close")

    def is_closing(self):
        return "close" in self.calls


def test_a_head_and_its_body_are_one_write_and_nothing_is_lost_or_reordered():
    async def talk():
        transport = _JoiningTransport(real := Recording())
        transport.write(b"head ")
        transport.write(b"body")
        transport.write(b"a head alone")
        await asyncio.sleep(0)
        assert real.calls == [b"head body", b"a head alone"]
        transport.write(b"head")
        transport.write(bytes(100_000))
        transport.write(b"last")
        transport.close()
        await asyncio.sleep(0)
        assert real.calls[2:] == [b"head", bytes(100_000), b"last", "close"]

    asyncio.run(talk())
