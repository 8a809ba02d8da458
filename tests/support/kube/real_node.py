"""A real kubelet and containerd, without cgroups or a pod network. For scripts/try-image."""

import json
import subprocess

NODE = "node"

_CONTAINERD = """\
version = 2
root = "{folder}/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:1"
restrict_oom_score_adj = true
disable_cgroup = true
disable_apparmor = true
cni = {{ conf_dir = "{folder}/cni" }}
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = {{ BinaryName = "{folder}/runtime" }}
"""
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "address": "127.0.0.1",
    "healthzPort": 0,
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "failSwapOn": False,
    "oomScoreAdj": 0,
    "makeIPTablesUtilChains": False,
    "imageGCHighThresholdPercent": 100,
    "evictionHard": {"memory.available": "10Mi"},
    "localStorageCapacityIsolation": False,
    "featureGates": {"KubeletInUserNamespace": True},
}


def start_node(plane, archives):
    """Its processes end with the PID namespace."""
    folder = plane.folder

    def start(*command):
        with (folder / f"{command[0]}.log").open("wb") as log:
            subprocess.Popen(command, stdout=log, stderr=log)

    (folder / "runtime").write_text('#!/bin/sh\nexec crun --cgroup-manager=disabled "$@"\n')
    (folder / "runtime").chmod(0o755)
    (folder / "containerd.toml").write_text(_CONTAINERD.format(folder=folder))
    settings = _KUBELET | {"volumePluginDir": str(folder / "plugins")}
    (folder / "kubelet.json").write_text(json.dumps(settings))
    start("containerd", "--config", folder / "containerd.toml")
    for archive in archives:
        plane.run("ctr", "--connect-timeout=60s", "--namespace=k8s.io", "images", "import", archive)
    options = [f"--kubeconfig={plane.kubeconfig}", f"--hostname-override={NODE}"]
    start("kubelet", "--config", folder / "kubelet.json", *options, "--node-ip=10.200.0.1")
