"""Pods that use the node's volumes and devices in any combination."""

import operator
from collections import Counter

from tests.support.node import container, pod
from tests.support.plugins import DRA_API, RESOURCE, bound_claim

PORT = 8000
FEATURES = ("configMap", "secret", "emptyDir", "memory", "csi", "device", "claim")
# What a handler must answer for each feature, besides its own name.
WORDS = {
    "configMap": ["from-map"],
    "secret": ["from-secret", "from-secret"],  # In a file and in a variable.
    "device": ["IDS=dev-"],
    "claim": ["CLAIM_A="],
    **{writable: ["once;"] for writable in ("emptyDir", "memory", "csi", "pvc")},
}


class Manifests:
    """Making one creates the objects that its pods refer to."""

    def __init__(self, rig, ledger):
        self._rig, cluster = rig, rig.cluster
        cluster.create(rig.path("configmaps"), {"metadata": {"name": "map"}, "data": {"word": "from-map"}})
        secret = {"metadata": {"name": "secret"}, "stringData": {"word": "from-secret"}}
        cluster.create(rig.path("secrets"), secret)
        wish = {"devices": {"requests": [{"name": "a", "exactly": {"deviceClassName": "any"}}]}}
        templates = rig.path("resourceclaimtemplates", group=DRA_API[1:])
        cluster.create(templates, {"metadata": {"name": "one"}, "spec": {"spec": wish}})
        modes = {"volumeLifecycleModes": ["Persistent", "Ephemeral"]}
        claim = bound_claim(cluster, rig.namespace, rig.plugin.name, driver_spec=modes)
        self._volumes = {
            "configMap": {"configMap": {"name": "map"}},
            "secret": {"secret": {"secretName": "secret"}},
            "emptyDir": {"emptyDir": {}},
            "memory": {"emptyDir": {"medium": "Memory"}},
            "csi": {"csi": {"driver": rig.plugin.name}},
            "pvc": {"persistentVolumeClaim": claim["persistentVolumeClaim"]},
            "ledger": {"hostPath": {"path": str(ledger), "type": "Directory"}},
        }

    def handler(self, name, image, features, host_port=None):
        """It answers with its name, its files and its environment. An init container writes some of them."""
        files = {feature: f"/{feature}/word" for feature in features if feature in self._volumes}
        reads = [word for path in files.values() for word in ("cat", path)]
        spec = self._spec(image, features, ["say", name, *reads, "env"])
        main = spec["containers"][0]
        main["ports"] = [{"containerPort": PORT, **({"hostPort": host_port} if host_port else {})}]
        if blank := [path for feature, path in files.items() if "once;" in WORDS[feature]]:
            writes = [word for path in blank for word in ("write", path, "once;")]
            init = container(image, name="init", args=["init", *writes], volumeMounts=main["volumeMounts"])
            spec["initContainers"] = [init]
        made = pod(name, **spec)
        made["metadata"]["labels"] = {"role": "handler", **dict.fromkeys(features, "used")}
        return made

    def job(self, name, image, features, policy, work):
        """Each run adds `s` to the Job's ledger file when it starts, and `f` when it finishes."""
        steps = ["write", f"/ledger/{name}", "s", *work, "say", "done", "write", f"/ledger/{name}", "f"]
        spec = self._spec(image, [*features, "ledger"], steps) | {"restartPolicy": policy}
        template = {"metadata": {"labels": dict.fromkeys(features, "used")}, "spec": spec}
        return {"metadata": {"name": name}, "spec": {"backoffLimit": 100, "template": template}}

    def _spec(self, image, features, steps):
        used = [feature for feature in features if feature in self._volumes]
        mounts = [{"name": feature.lower(), "mountPath": f"/{feature}"} for feature in used]
        main = container(image, args=["guest", *steps], volumeMounts=mounts, resources={})
        spec = {
            "containers": [main],
            "volumes": [{"name": feature.lower(), **self._volumes[feature]} for feature in used],
            "tolerations": [{"operator": "Exists"}],
        }
        if "secret" in features:
            main["envFrom"] = [{"secretRef": {"name": "secret"}}]
        if "device" in features:
            main["resources"]["limits"] = {RESOURCE: 1}
        if "claim" in features:  # Only the scheduler allocates a claim.
            spec["resourceClaims"] = [{"name": "claim", "resourceClaimTemplateName": "one"}]
            main["resources"]["claims"] = [{"name": "claim"}]
        else:
            spec["nodeName"] = self._rig.node.name
        return spec


def answers_rightly(found, text):
    """Whether `text` is what the handler pod `found` should say."""
    metadata = found["metadata"]
    words = Counter(word for label in metadata["labels"] for word in WORDS.get(label, ()))
    # A kill can cut short the init container of a passing pod, which then writes again.
    enough = operator.ge if metadata["name"].startswith("handler-") else operator.eq
    named = text.startswith(f"{metadata['name']}\n")
    return named and all(enough(text.count(word), count) for word, count in words.items())
