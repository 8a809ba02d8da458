"""docs/guides/kubernetes.md, as written. The chart's Deployment gets no pod, so the operator is a
process under the rights that the chart gave it."""

import json

import pytest

from tests.kubernetes.operator.rig import IMAGE, MIB, wait_for
from tests.manual.pages import ROOT
from tests.manual.reader import following, on_s3, recover
from tests.support.volumes import noise

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("kubernetes"), pytest.mark.timeout(900)]


def test_the_guide(operator, cluster, minio, tmp_path, monkeypatch):
    cluster.api.create("Namespace", "shop")
    wait_for(lambda: cluster.api.get("ServiceAccount", "default", "shop"), "the namespace")
    cluster.storage.write(cluster.claim("orders", "shop", "4Mi"), content := noise(4 * MIB))
    monkeypatch.setenv("KUBECONFIG", str(cluster.kubeconfig))
    minio.configure(monkeypatch)
    (tmp_path / "src").symlink_to(ROOT / "src")
    image, tag = IMAGE.split(":")
    replacements = on_s3(minio) | {"registry.example.com/blockhaul": image, "0.1.0": tag}

    with following("guides/kubernetes.md", tmp_path, replacements) as reader:
        try:
            reader.run("Install")
            operator.start()
            reader.run("Back up", "Restore")
        finally:  # or they would start movers in later tests
            for kind in "Schedule", "Repository":
                cluster.api.request("DELETE", cluster.api.path(kind, "shop"))
        assert "checked 1 snapshot" in reader.run("Check it without the cluster")
    assert cluster.storage.read(cluster.handle("orders-restored", "shop")) == content

    location, key = f"{replacements['s3://backups']}/shop", tmp_path / "shop.key"
    found = recover(tmp_path / "new", minio, location, key, "pvc:east/shop/orders")
    assert (found / "orders").read_bytes() == content
    assert json.loads((found / "orders.pvc.json").read_text())["metadata"]["name"] == "orders"
