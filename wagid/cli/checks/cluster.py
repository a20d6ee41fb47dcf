"""Checks that may ask the cluster: credentials, the clock and pod networking."""

import asyncio
import contextlib
from pathlib import Path

from wagid.cli.checks.finding import Finding
from wagid.cluster import certificates, diagnosis, location
from wagid.cluster.client import Api
from wagid.cluster.credentials import Credentials
from wagid.config import Config
from wagid.errors import WagidError
from wagid.host import addresses
from wagid.model import Json
from wagid.network import check as network

NODE_SECONDS = 10.0


async def findings(config: Config) -> list[Finding]:
    diagnosed, node = await asyncio.gather(diagnosis.diagnose(config), _node(config, location.find(config)))
    found = [Finding(each.topic, each.level, each.message, each.remedy) for each in diagnosed]
    try:
        node_ips = await addresses.node_ips(config.node_ip)
    except WagidError as error:
        return [*found, Finding("network", "error", str(error), "Set --node-ip to an address of this host")]
    of_network = await network.findings(config, node_ips, node)
    return found + [Finding("network", each.level, each.message, each.advice) for each in of_network]


async def _node(config: Config, kubeconfig: Path | None) -> Json | None:
    """This node's Node. If it cannot be read, the diagnosis says why."""
    if kubeconfig is not None:
        with contextlib.suppress(WagidError, TimeoutError):
            credentials = Credentials.from_file(kubeconfig, location.pki_dir(config))
            async with asyncio.timeout(NODE_SECONDS), Api(credentials) as api:
                name, cert_pem = config.node_name, credentials.user.cert_pem
                if cert_pem and "node_name" not in config.model_fields_set:
                    name = certificates.summary(cert_pem).node_name or name
                return await api.get(f"/api/v1/nodes/{name}")
    return None
