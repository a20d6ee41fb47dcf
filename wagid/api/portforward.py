"""`kubectl port-forward`: each TCP connection is a pair of SPDY streams, one for data and one for errors."""

import asyncio
import contextlib
import functools
import re

from aiohttp import web

from wagid.api import spdy
from wagid.errors import WagidError
from wagid.pods.view import PodView

PROTOCOLS = ("portforward.k8s.io",)
DIAL_SECONDS = 30.0


async def handle(request: web.Request, view: PodView) -> web.StreamResponse:
    return await spdy.serve(request, PROTOCOLS, functools.partial(_pair_streams, view))


async def _pair_streams(view: PodView, session: spdy.Session) -> None:
    waiting: dict[tuple[str, str], asyncio.Future[spdy.Stream]] = {}

    async def await_partner(first: spdy.Stream, key: tuple[str, str]) -> None:
        with contextlib.closing(first):
            try:
                second = await asyncio.wait_for(waiting[key], spdy.STREAM_CREATION_SECONDS)
            except TimeoutError:
                return
            finally:
                del waiting[key]
            with contextlib.closing(second):
                await _forward(view, *((first, second) if key[1] == "error" else (second, first)))

    async with asyncio.TaskGroup() as group:
        while True:
            stream = await session.accept()
            request_id, kind = stream.headers.get("requestid", ""), stream.headers.get("streamtype", "")
            wanted = request_id, "data" if kind == "error" else "error"
            partner = waiting.get((request_id, kind))
            if partner is not None and not partner.done():
                partner.set_result(stream)
            elif kind in ("data", "error") and wanted not in waiting:
                waiting[wanted] = asyncio.get_running_loop().create_future()
                group.create_task(await_partner(stream, wanted))
            else:
                stream.close()


async def _forward(view: PodView, data: spdy.Stream, errors: spdy.Stream) -> None:
    errors.stop_reading()
    port = data.headers.get("port", "")
    try:
        if not re.fullmatch("[0-9]{1,5}", port) or not 0 < int(port) < 65536:
            raise WagidError("that is not a port number")
        reader, writer = await asyncio.wait_for(view.dial(int(port)), DIAL_SECONDS)
    except (WagidError, OSError) as error:
        cause = getattr(error, "strerror", None) or str(error) or "timed out"
        await errors.write(f"error forwarding port {port} to pod {view.pod}: {cause}".encode())
        return

    # A broken connection is just closed: any error would make kubectl drop all its other connections too.
    async def to_pod() -> None:
        with contextlib.suppress(OSError):
            async for chunk in data:
                if writer.is_closing():
                    break
                writer.write(chunk)
                await writer.drain()
            if not writer.is_closing():
                writer.write_eof()
        data.stop_reading()
        await data.was_reset.wait()

    async def from_pod() -> None:
        with contextlib.suppress(OSError):
            while chunk := await reader.read(spdy.CHUNK_BYTES):
                await data.write(chunk)

    with contextlib.closing(writer):
        async with asyncio.TaskGroup() as group:
            sending, receiving = group.create_task(to_pod()), group.create_task(from_pod())
            sending.add_done_callback(lambda _: receiving.cancel())
            receiving.add_done_callback(lambda _: sending.cancel())
