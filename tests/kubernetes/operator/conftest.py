import pytest


@pytest.fixture(scope="module")
def operator_process(running_cluster):
    from tests.kubernetes.operator.rig import Operator, install

    install(running_cluster)
    process = Operator(running_cluster)
    yield process
    process.kill()
    running_cluster.api.delete("Lease", "blockhaul-operator", "blockhaul")


@pytest.fixture
def operator(operator_process, cluster):
    """Not started. A fault of its own fails the test, though it would get over it."""
    yield operator_process
    print(operator_process.log())
    assert "Traceback" not in operator_process.log()


@pytest.fixture
def tenants(operator, cluster, minio):
    """Makes one at each call. Their Repositories go, or they would start movers later."""
    from tests.kubernetes.operator.rig import Tenant

    made = []

    def make():
        made.append(tenant := Tenant(cluster, minio))
        return tenant

    yield make
    for tenant in made:
        for kind in "Schedule", "Repository":
            cluster.api.request("DELETE", cluster.api.path(kind, tenant.name))
        tenant.user.close()
