import os

import pytest


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """The one control plane of this run, as its administrator. To stop or change one, start your own."""
    from tests.support import cluster_keeper

    base = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        return cluster_keeper.shared(base.parent, os.getppid())
    return cluster_keeper.shared(base, os.getpid())


@pytest.fixture
def namespace(cluster):
    """A new namespace, with its default service account."""
    name = cluster.new_namespace()
    yield name
    # Deleting the namespace itself would cost the controller a request for each kind of object.
    for kinds in ("apps/v1 deployments replicasets daemonsets statefulsets", "batch/v1 cronjobs jobs"):
        group, *resources = kinds.split()
        for resource in resources:
            cluster.delete(f"/apis/{group}/namespaces/{name}/{resource}")
    cluster.delete(f"/api/v1/namespaces/{name}/pods", {"gracePeriodSeconds": 0})
