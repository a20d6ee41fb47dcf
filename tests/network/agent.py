"""The network part of a daemon as a process of its own, which tests start inside a namespace.

It reads calls as lines of JSON and answers each. Every socket that it opens answers HTTP with its pod's name.
"""

import asyncio
import json
import logging
import os
import sys

from wagid.config import Config
from wagid.daemon import network as wiring
from wagid.daemon.context import Context
from wagid.errors import WagidError
from wagid.host import fdstore
from wagid.model import Pod
from wagid.network import check


class Agent:
    def __init__(self, context, network):
        self.context, self.network, self.servers = context, network, {}

    async def attach(self, pod):
        return await self.network.attach(Pod(pod))

    async def attach_all(self, pods, port):
        async def one(pod):
            await self.network.listen(Pod(pod), port)
            return await self.attach(pod)

        return await asyncio.gather(*map(one, pods))

    async def listen(self, pod, port, host=None):
        async def answer(reader, writer):
            try:
                await reader.readuntil(b"\r\n\r\n")
                writer.write(f"HTTP/1.0 200 OK\r\n\r\n{Pod(pod).name}".encode())
            except (OSError, asyncio.IncompleteReadError):
                pass
            writer.close()

        listeners = await self.network.listen(Pod(pod), port, host)
        for listener in listeners:
            server = await asyncio.start_server(answer, sock=listener.dup())
            self.servers.setdefault(Pod(pod).uid, []).append(server)
        return [listener.getsockname()[:2] for listener in listeners]

    async def dial(self, pod, port):
        reader, writer = await self.network.dial(Pod(pod), port)
        writer.write(b"GET / HTTP/1.0\r\n\r\n")
        answer = await reader.read()
        writer.close()
        return answer.decode().partition("\r\n\r\n")[2]

    async def detach(self, pod):
        for server in self.servers.pop(Pod(pod).uid, ()):
            server.close()
        await self.network.detach(Pod(pod))

    async def sweep(self, uids):
        await self.network.sweep(uids)

    async def held(self):
        fdstore.store().flush()
        return sum(len(fdstore.store().get(name)) for name in fdstore.store().names())

    async def check(self, node=None):
        found = await check.findings(self.context.config, self.context.node_ips, node)
        return [[finding.level, f"{finding.message}: {finding.remedy}"] for finding in found]

    async def reexec(self, settings):
        fdstore.store().reexec([sys.executable, __file__, json.dumps(settings)])


async def main(settings):
    config = Config.model_validate(settings)
    context = Context(config, config.node_ip, restart=lambda: None)
    agent = Agent(context, await wiring.start(context, None))
    print(json.dumps({"value": "started"}), flush=True)
    while line := await asyncio.to_thread(sys.stdin.readline):
        name, *arguments = json.loads(line)
        try:
            answer = {"value": await getattr(agent, name)(*arguments)}
        except (WagidError, OSError) as error:
            answer = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(answer), flush=True)
    os._exit(0)


if __name__ == "__main__":
    fdstore.store()
    logging.basicConfig(level=logging.INFO)
    asyncio.run(main(json.loads(sys.argv[1])))
