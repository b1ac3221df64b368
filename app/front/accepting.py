"""Sharing out new connections among the front ends, which all listen on one socket."""

import asyncio
import functools
import logging
import socket

import uvicorn

log = logging.getLogger("adframe")
_TURN_SECONDS = 0.001
_LATELY_SECONDS = 0.25
_RETRY_SECONDS = 0.1


class FairServer(uvicorn.Server):
    """Whichever front end wakes first would take most of a pool of connections that opens at once, and keep them.

    So one that holds more than it lately has gives the others a turn. Connections that come and go seldom cause that.
    """

    def __init__(self, config: uvicorn.Config, listener: socket.socket) -> None:
        super().__init__(config)
        self._listener = listener

    async def main_loop(self) -> None:
        with self._listener:
            self._listener.setblocking(False)
            self._listener.listen(self.config.backlog)
            accepting = asyncio.create_task(self._accept())
            await super().main_loop()
            accepting.cancel()
            await asyncio.wait([accepting])

    async def _accept(self) -> None:
        loop, most, forget_at = asyncio.get_running_loop(), 0, 0.0
        state = {"config": self.config, "server_state": self.server_state, "app_state": self.lifespan.state}
        protocol = functools.partial(self.config.http_protocol_class, **state)
        while True:
            try:
                connection, _ = await loop.sock_accept(self._listener)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                await loop.connect_accepted_socket(protocol, connection)
            except OSError as error:  # such as too many open files
                log.error("a connection could not be taken: %s", error)
                await asyncio.sleep(_RETRY_SECONDS)
            held = len(self.server_state.connections)
            if loop.time() > forget_at:
                most, forget_at = held - 1, loop.time() + _LATELY_SECONDS
            if held > most:
                most = held
                await asyncio.sleep(_TURN_SECONDS)
