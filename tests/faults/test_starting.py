"""Files that stop a daemon's start, and are left for whoever can mend them."""

import pytest

from tests.support.node import Node
from wagid.host import paths, state


def refusal(node, *flags):
    done = node.wagid("run", *flags)
    assert (done.returncode, "Traceback" in done.stderr) == (1, False), done.stderr
    return done.stderr


@pytest.mark.parametrize(
    ("kind", "name", "network"),
    [
        ("pod", "checkpoints/a.json", "host"),
        ("claims", "plugin-state/claims/a.json", "host"),
        ("discovery-handlers", "discovery-handlers.json", "host"),
        pytest.param("pod-ips", "network/leases/a.json", "routed", marks=pytest.mark.root),
        pytest.param("cni-attachment", "network/cni/a.json", "cni", marks=pytest.mark.root),
    ],
)
def test_a_file_from_a_later_release(scratch, kind, name, network):
    node = Node(scratch, prefix=[] if network == "host" else ["unshare", "--net", "--mount"])
    (path := node.data_dir / name).parent.mkdir(parents=True)
    (path.parent / paths.MARK).touch()
    path.write_bytes(content := state.encode(kind, 99, {}))
    assert f"{path}: format version 99 is from a later wagid" in refusal(node, "--network", network)
    assert path.read_bytes() == content


@pytest.mark.parametrize("content", ["", "apiVersion: v1\nkind: Config\nclusters:\n- name: local\n  clus"])
def test_a_kubeconfig_that_is_cut_short_does_not_make_the_node_standalone(scratch, content):
    node = Node(scratch)
    (path := node.data_dir / "pki" / "kubeconfig").parent.mkdir(parents=True)
    path.write_text(content)
    assert str(path) in refusal(node)
