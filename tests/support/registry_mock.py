"""A registry in the test's own event loop, for what a real one will not do on demand."""

import asyncio
import contextlib

from aiohttp import web

from tests.support.registry import Publisher, digest


@contextlib.asynccontextmanager
async def serving(handler, ssl=None):
    """Answer every request with `handler`, on loopback. Gives `host:port`."""
    server = web.Server(handler, handler_cancellation=True)
    listener = await asyncio.get_running_loop().create_server(server, "127.0.0.1", 0, ssl=ssl)
    try:
        yield f"127.0.0.1:{listener.sockets[0].getsockname()[1]}"
    finally:
        listener.close()
        await server.shutdown(0.01)


class MockRegistry(Publisher):
    """`intercept(request)` may answer in the registry's place, or return None."""

    def __init__(self):
        self.host = None
        self.content = {}
        self.requests = []
        self.intercept = None

    def store_blob(self, repository, data):
        self.content[f"/v2/{repository}/blobs/{digest(data)}"] = data

    def store_manifest(self, repository, tag, media_type, data):
        for version in (tag, digest(data)):
            self.content[f"/v2/{repository}/manifests/{version}"] = data

    def count(self, method, part):
        return sum(request.method == method and part in request.path for request in self.requests)

    async def handle(self, request):
        self.requests.append(request)
        if self.intercept and (response := await self.intercept(request)) is not None:
            return response
        if (data := self.content.get(request.path)) is None:
            return web.json_response({"errors": [{"message": "manifest unknown"}]}, status=404)
        return web.Response(body=data, headers={"Docker-Content-Digest": digest(data)})
