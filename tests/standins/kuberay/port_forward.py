"""The kubelet's end of a port-forward. SIGUSR1 cuts them all, and a file `offline` refuses more."""

import asyncio
import contextlib
import signal
import ssl
import sys

from aiohttp import web

from tests.standins.kuberay.api import FOLDER


async def serve(listener):
    forwards = set()

    async def forward(request):
        if (FOLDER / "offline").exists():
            raise web.HTTPServiceUnavailable
        port = int(request.query["port"])
        ws = web.WebSocketResponse(protocols=["v4.channel.k8s.io"], compress=False)
        await ws.prepare(request)
        forwards.add(request.transport)
        for channel in (0, 1):
            await ws.send_bytes(bytes([channel]) + port.to_bytes(2, "little"))
        try:
            reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=1 << 18)
        except OSError:
            await ws.send_bytes(b"\x01connection refused")
            return ws

        async def down():
            with contextlib.suppress(ConnectionError):
                while data := await reader.read(1 << 18):
                    await ws.send_bytes(b"\0" + data)
            await ws.close()

        task = asyncio.create_task(down())
        with contextlib.suppress(ConnectionError), contextlib.closing(writer):
            async for message in ws:
                writer.write(message.data[1:])
                await writer.drain()
        task.cancel()
        return ws

    app = web.Application()
    app.router.add_route("*", "/portForward/{namespace}/{pod}", forward)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(FOLDER / "tls.crt", FOLDER / "tls.key")
    runner = web.AppRunner(app)
    await runner.setup()
    await web.SockSite(runner, listener, ssl_context=tls).start()
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGUSR1, lambda: [transport.abort() for transport in forwards])
    await asyncio.to_thread(sys.stdin.read)
