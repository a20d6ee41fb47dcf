from wagid.contracts.runtime import LogQuery
from wagid.model import Pod


def make_pod(name="hello", uid=None):
    return Pod({"metadata": {"name": name, "namespace": "shop", "uid": uid or f"uid-{name}"}, "spec": {}})


async def text_of(logs, pod, restart=0, **query):
    return b"".join([line.text async for line in logs.read(pod, "app", restart, LogQuery(**query))])
