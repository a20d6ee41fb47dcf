"""What is wrong between this host and its cluster, for `wagid check`. It changes nothing."""

import asyncio
import email.utils
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Literal

from wagid import units
from wagid.cluster import certificates, cordon, location, signing
from wagid.cluster.client import Api, ApiError, NotFound, Unreachable
from wagid.cluster.credentials import Credentials
from wagid.config import Config
from wagid.errors import WagidError
from wagid.model import Json

# Certificates are backdated by five minutes; beyond that, new ones look invalid.
SKEW_WARNING, SKEW_ERROR = 30, 300
_REQUEST_SECONDS = 5
_REJOIN = "Run `wagid join` with a new token from `kubeadm token create --print-join-command`"
_SET_CLOCK = "Set the clock, and keep it set: `timedatectl set-ntp true`"


@dataclass(frozen=True, slots=True)
class Finding:
    topic: str
    level: Literal["ok", "warning", "error"]
    message: str
    remedy: str = ""


async def diagnose(config: Config) -> list[Finding]:
    if not (path := location.find(config)):
        if config.kubeconfig or (config.bootstrap_file and config.kubeconfig is None):
            message = f"{location.candidates(config)[-1]} does not exist"
            return [Finding("kubeconfig", "warning", message, "Run `wagid join`, or correct --kubeconfig")]
        return [Finding("kubeconfig", "ok", "none, so the node is standalone")]
    try:
        credentials = await asyncio.to_thread(Credentials.from_file, path, location.pki_dir(config))
        held = certificates.summary(credentials.user.cert_pem) if credentials.user.cert_pem else None
    except WagidError as error:
        return [Finding("kubeconfig", "error", str(error), "Check as the service's user, or mend the file")]
    found = [Finding("kubeconfig", "ok", str(path))]
    if (mode := path.stat().st_mode & 0o777) & 0o004:
        found = [Finding("kubeconfig", "warning", f"{path} has mode {mode:o}", f"Run `chmod 600 {path}`")]
    name = config.node_name
    if held:
        if "node_name" not in config.model_fields_set:
            name = held.node_name or name
        found.append(judge_certificate(held, name, time.time()))
    async with Api(credentials, timeout=_REQUEST_SECONDS) as api:
        try:
            async for finding in _ask(api, name):
                found.append(finding)
        except Unreachable as error:
            untrusted = "Check this host's clock, and the kubeconfig's `server` and CA"
            remedy = untrusted if error.reason == "Untrusted" else "Check the address, routes and firewalls"
            found.append(Finding("api server", "error", str(error), remedy))
        except ApiError as error:
            refused = "the API server does not accept them" if error.status == 401 else str(error)
            found.append(Finding("credentials", "error", refused, _REJOIN))
    return found


def judge_certificate(held: certificates.Summary, name: str, now: float) -> Finding:
    ends = units.timestamp(held.ends)
    if now >= held.ends:
        return Finding("credentials", "error", f"the client certificate expired at {ends}", _REJOIN)
    if now < held.starts:
        message = f"the client certificate is not valid until {units.timestamp(held.starts)}"
        return Finding("credentials", "error", message, _SET_CLOCK)
    if held.node_name not in (None, name):
        message = f"the client certificate is for the node {held.node_name}, not {name}"
        return Finding("credentials", "error", message, f"Set --node-name {held.node_name}, or join again")
    if now > held.starts + 0.92 * (held.ends - held.starts):
        message = f"the client certificate expires at {ends} and has not been renewed"
        return Finding("credentials", "warning", message, "Start wagid, and look at `kubectl get csr`")
    return Finding("credentials", "ok", f"{held.user}, valid until {ends}")


def judge_clock(ahead: float) -> Finding:
    if abs(ahead) < SKEW_WARNING:
        return Finding("clock", "ok", "agrees with the API server's")
    message = f"{abs(ahead):.0f} s {'ahead of' if ahead > 0 else 'behind'} the API server's"
    return Finding("clock", "error" if abs(ahead) >= SKEW_ERROR else "warning", message, _SET_CLOCK)


def judge_node(node: Json) -> Iterator[Finding]:
    name = node["metadata"]["name"]
    for each in node["status"].get("conditions") or []:
        said = each.get("message") or each.get("reason")
        if each["type"] == "Ready" and each["status"] == "True":
            yield Finding("node", "ok", f"{name} is Ready")
        elif each["type"] == "Ready":
            yield Finding("node", "warning", f"{name} is not Ready: {said}", "Start wagid, or read its log")
        elif each["type"].endswith("Pressure") and each["status"] == "True":
            yield Finding(
                "node", "warning", f"{each['type']}: {said}", "Free some, or see pressureThresholds"
            )
    if node["spec"].get("unschedulable") and cordon.CORDONED not in node["metadata"].get("annotations", {}):
        yield Finding("node", "warning", f"{name} is cordoned", f"Run `kubectl uncordon {name}`")


async def _ask(api: Api, name: str) -> AsyncIterator[Finding]:
    date = await api.date()
    now = time.time()
    yield Finding("api server", "ok", f"{api.credentials.server.url} answers")
    if stamp := email.utils.parsedate_tz(date):
        yield judge_clock(now - email.utils.mktime_tz(stamp))
    try:
        for finding in judge_node(await api.get(f"/api/v1/nodes/{name}")):
            yield finding
    except NotFound:
        yield Finding("node", "warning", f"{name} is not registered", "Start wagid, or read its log")
        return
    selector = "spec.signerName=kubernetes.io/kubelet-serving"
    requests = (await api.get(signing.REQUESTS, fieldSelector=selector))["items"]
    own = [each for each in requests if each["spec"].get("username") == f"system:node:{name}"]
    newest = max(own, key=lambda each: each["metadata"]["creationTimestamp"], default=None)
    if newest and not newest["status"].get("conditions"):
        # Not a fault: most clusters never approve these, and their API server does not verify nodes.
        request = newest["metadata"]["name"]
        message = f"for clients that verify it, run `kubectl certificate approve {request}`"
        yield Finding("serving certificate", "ok", message)
