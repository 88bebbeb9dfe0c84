"""A connection's guards, in front of an application that echoes bodies."""

import asyncio
import socket
import unittest

import uvicorn
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from sgl_engram.entrypoints.http.connection import Connection
from sgl_engram.entrypoints.http.server import Listener
from testkit.registry import register_cpu_ci
from testkit.server import HOST

register_cpu_ci(est_time=2, suite="base-a-test-cpu")

OFFER = b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"


def post(body, path=b"/", headers=b""):
    return b"POST %b HTTP/1.1\r\n%bContent-Length: %d\r\n\r\n%b" % (path, headers, len(body), body)


class ConnectionTest(unittest.IsolatedAsyncioTestCase):
    async def asyncSetUp(self):
        self.release = asyncio.Event()
        config = uvicorn.Config(self.echo, http=Connection, lifespan="off", log_config=None, interface="asgi3")
        config.timeout_keep_alive = config.timeout_graceful_shutdown = 0.5
        self.listener, listening = Listener(config), socket.create_server((HOST, 0))
        self.port = listening.getsockname()[1]
        self.serving = asyncio.create_task(self.listener.serve([listening]))

    async def asyncTearDown(self):
        self.release.set()
        self.listener.should_exit = True
        await self.serving

    async def echo(self, scope, receive, send):
        try:
            body = b"unread" if scope["path"] == "/refuse" else await Request(scope, receive).body()
        except ClientDisconnect:
            return
        if scope["path"] == "/slow":
            await self.release.wait()
        await Response(b"<%b>" % body)(scope, receive, send)

    async def connect(self, data):
        reader, writer = await asyncio.open_connection(HOST, self.port)
        self.addCleanup(writer.close)
        writer.write(data)
        return reader, writer

    async def until_closed(self, reader):
        return await asyncio.wait_for(reader.read(), 30)

    async def test_silence_ends_a_connection_unless_it_is_owed_a_reply(self):
        half = post(b"half")[:-1]
        slow = [(await self.connect(post(b"slow", b"/slow") + rest))[0] for rest in (b"", half)]
        silent = [(await self.connect(data))[0] for data in (b"", b"POST / HT", half)]
        self.assertEqual([await self.until_closed(reader) for reader in silent], [b""] * 3)
        self.release.set()
        for reader in slow:
            self.assertRegex(await self.until_closed(reader), b"<slow>$")

    async def test_so_does_silence_after_the_rest_of_a_refused_body(self):
        reader, writer = await self.connect(post(b"ab", b"/refuse")[:-1])
        await reader.readuntil(b"<unread>")
        writer.write(b"b")
        self.assertEqual(await self.until_closed(reader), b"")

    async def test_what_is_not_http_is_logged(self):
        with self.assertLogs("sgl_engram", "WARNING") as logs:
            reader, _ = await self.connect(b"\x16\x03\x01 a TLS handshake")
            self.assertRegex(await self.until_closed(reader), b"^HTTP/1.1 400")
        self.assertRegex(logs.output[0], f"{HOST}: 400.*not a valid HTTP")

    async def test_an_offer_to_upgrade_loses_no_body(self):
        chunked = b"POST / HTTP/1.1\r\n%bTransfer-Encoding: chunked\r\n\r\n3\r\ntwo\r\n0\r\n\r\n" % OFFER
        reader, _ = await self.connect(post(b"one", headers=OFFER) + chunked + post(b"three"))
        self.assertRegex(await self.until_closed(reader), b"(?s)^HTTP/1.1 200.*<one>.*<two>.*<three>$")


if __name__ == "__main__":
    unittest.main()
