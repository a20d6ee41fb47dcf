"""Configurations, nodes that serve them, and a sysfs tree to plug things into."""

import json
import os
import shutil
from pathlib import Path

import yaml

from tests.support.cluster_admin import Refusal
from tests.support.node import Node, container, pod
from tests.support.tools import ROOT
from tests.support.waiting import until
from tests.support.workloads import in_phase
from wagid.devices import names

# Lists what a JSON file says, so that a test decides when devices come and go.
LISTED = """
import json, pathlib
from wagid.hookspecs import *

class Listed(DeviceBackend):
    name, interval = "listed", 0.05

    def discover(self, query):
        for id, properties in json.loads(pathlib.Path(query.details).read_text()).items():
            yield Device(id, properties, [DeviceNode("/dev/zero", "/dev/thing", "r")])

@hookimpl
def wagid_device_backends():
    return [Listed()]
"""


def install(cluster):
    files = ("akri-crds", "devices-rbac", "devices-only-rbac", "deviceclass")
    arguments = ["apply", "--server-side", *(f"--filename={ROOT}/etc/{name}.yaml" for name in files)]
    try:
        cluster.kubectl(*arguments)
    except AssertionError:  # Another test process was creating the same objects.
        cluster.kubectl(*arguments)
    for plural in ("configurations", "instances"):
        until(lambda: cluster.get(names.collection("default", plural)), plural)  # noqa: B023


def grant(cluster, namespace, subject=None):
    """What the manual says to do for another namespace: copy a RoleBinding."""
    binding = list(yaml.safe_load_all((ROOT / "etc" / "devices-rbac.yaml").read_text()))[1]
    binding["metadata"] = {"generateName": "devices-"}
    binding["subjects"] = [subject] if subject else binding["subjects"]
    cluster.create(f"/apis/rbac.authorization.k8s.io/v1/namespaces/{namespace}/rolebindings", binding)


def new_namespace(cluster):
    name = cluster.new_namespace()
    grant(cluster, name)
    return name


def configuration(name, handler="debugEcho", details=None, dra=False, **spec):
    details = {"descriptions": ["foo0"]} if details is None else details
    text = yaml.safe_dump(details) if isinstance(details, dict) else str(details)
    return {
        "apiVersion": "akri.sh/v0",
        "kind": "Configuration",
        "metadata": {"name": name, "annotations": {"wagid/allocation": "dra"} if dra else {}},
        "spec": {"discoveryHandler": {"name": handler, "discoveryDetails": text}, **spec},
    }


def create(cluster, namespace, document):
    try:
        return cluster.create(names.collection(namespace, "configurations"), document)
    except Refusal as refusal:  # The API server holds back the first writes to a new CRD.
        assert refusal.status in (429, 503), refusal
        return cluster.create(names.collection(namespace, "configurations"), document)


def instances(cluster, namespace, of):
    listed = cluster.get(names.collection(namespace, "instances"))["items"]
    return {
        item["metadata"]["name"]: item["spec"] for item in listed if item["spec"]["configurationName"] == of
    }


def user(name, image, resource, *arguments, count=1, **spec):
    """A pod that asks for `akri.sh/<resource>`."""
    limits = {"limits": {f"akri.sh/{resource}": count}}
    main = container(image, command=["probe", *arguments], resources=limits)
    return pod(name, main, **{"restartPolicy": "Never", "terminationGracePeriodSeconds": 0, **spec})


def put(path, content):
    """Replace a file in one step."""
    draft = path.with_name(".draft")
    draft.write_text(content if isinstance(content, str) else json.dumps(content))
    draft.chmod(0o644)
    return draft.rename(path)


class DeviceNode(Node):
    def __init__(self, scratch, cluster=None, flags=(), **options):
        super().__init__(scratch, cluster, ["--allow-local-modules", *flags], **options)
        self.devices_dir = self.directory / "devices"
        self.devices_dir.mkdir(exist_ok=True)

    def configure(self, document):
        return put(self.devices_dir / f"{document['metadata']['name']}.json", document)

    def health(self, resource):
        rows = json.loads(self.local("/devices"))["items"]
        return {row["id"]: row["health"] for row in rows if row["resource"] == f"akri.sh/{resource}"}

    def await_health(self, resource, *states):
        until(lambda: sorted(self.health(resource).values()) == list(states), self.log)
        return sorted(self.health(resource))

    def allocatable(self, resource):
        return self.cluster.allocatable(self.name, f"akri.sh/{resource}")

    def problems(self, about=""):
        return [problem for problem in json.loads(self.local("/status"))["problems"] if about in problem]

    def problem(self, about):
        return until(lambda: self.problems(about), lambda: f"{about} in {self.problems()}")[0]

    def sockets(self, resource):
        return sorted(path.name for path in self.kubelet_dir.glob(f"device-plugins/wagid-{resource}*"))

    def run(self, manifest, namespace=None):
        """The output of a pod that succeeds."""
        self.apply(manifest, namespace)
        done = self.wait(manifest["metadata"]["name"], namespace, in_phase("Succeeded"))["metadata"]
        return self.output(done["name"], namespace=done["namespace"])


class Sysfs:
    def __init__(self, root):
        self.sys, self.dev, self.database = (Path(root, name) for name in ("sys", "dev", "udev"))
        for directory in (self.sys, self.dev, self.database):
            directory.mkdir(parents=True)

    def add(self, devpath, subsystem, driver=None, uevent="", **attributes):
        path = self.sys / "devices" / devpath
        path.mkdir(parents=True, exist_ok=True)
        home = self.sys / ("bus" if subsystem.startswith("usb") else "class") / subsystem
        listing = home / "devices" if subsystem.startswith("usb") else home
        listing.mkdir(parents=True, exist_ok=True)
        for name, value in {"uevent": uevent, **attributes}.items():
            (path / name).write_text(f"{value}\n")
        (path / "subsystem").symlink_to(home)
        if driver:
            (path / "driver").symlink_to(home / "drivers" / driver)
        (listing / path.name).symlink_to(os.path.relpath(path, listing))

    def plug(self, port, tty, vendor="0403", serial="A1", node="/dev/zero"):
        """A USB serial adapter, whose device node is a link to `node`."""
        (self.dev / tty).symlink_to(node)
        self.add(f"usb1/{port}", "usb", "usb", idVendor=vendor, idProduct="6001", serial=serial)
        self.add(f"usb1/{port}/{port}:1.0", "usb", "ftdi_sio", bInterfaceNumber="00")
        self.add(f"usb1/{port}/{port}:1.0/{tty}", "usb-serial", "ftdi_sio", port_number="0")
        uevent = f"MAJOR=188\nMINOR={tty[-1]}\nDEVNAME={tty}"
        self.add(f"usb1/{port}/{port}:1.0/{tty}/tty/{tty}", "tty", uevent=uevent)

    def unplug(self, port, tty):
        (self.sys / "class" / "tty" / tty).unlink()
        shutil.rmtree(self.sys / "devices" / "usb1" / port)
        for link in self.sys.glob("bus/*/devices/*"):
            if not link.exists():
                link.unlink()
        (self.dev / tty).unlink()

    def hook(self, interval=0.05):
        """A drop-in: the built-in backend on this tree, named `fake`."""
        return f"""
from pathlib import Path
from wagid.builtin.udev.backend import Udev
from wagid.hookspecs import hookimpl

class Fake(Udev):
    name, interval = "fake", {interval}
    sysfs, dev, database = map(Path, {[str(self.sys), str(self.dev), str(self.database)]})

@hookimpl
def wagid_device_backends():
    return [Fake()]
"""
