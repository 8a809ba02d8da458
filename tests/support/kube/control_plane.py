"""A real etcd, API server, controller manager and scheduler on loopback.

conda-forge: etcd kubernetes-server kubernetes-client kubernetes-helm.
"""

import base64
import contextlib
import json
import os
import shutil
import subprocess

import trustme
import urllib3

from tests.support.kube.api import Api, ApiError, dig, wait_for
from tests.support.minio import free_port

PROGRAMS = ("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl")

# No Deployment gets pods, and no node is found dead.
_CONTROLLERS = (
    "garbagecollector,job,ttl-after-finished,podgc,namespace,serviceaccount,resourcequota,"
    "root-ca-cert-publisher,clusterrole-aggregation,persistentvolume-binder,pv-protection,"
    "pvc-protection"
)


class ControlPlane:
    def __init__(self, folder, stack):
        self.folder = folder
        self.port = free_port()
        self.authority = trustme.CA()
        self.certificate = self.authority.issue_cert("127.0.0.1", "localhost")
        self.ca_file = folder / "ca.crt"
        self.authority.cert_pem.write_to_path(self.ca_file)
        self.api = Api(f"https://127.0.0.1:{self.port}", self.ca_file, os.urandom(24).hex())
        self.kubeconfig = self.write_kubeconfig("admin", self.api.token)
        self._stack = stack
        self._daemons = {}
        stack.callback(self.api.close)

    def write_kubeconfig(self, name, token, namespace="default"):
        authority = base64.b64encode(self.ca_file.read_bytes()).decode()
        cluster = {"server": self.api.server, "certificate-authority-data": authority}
        context = {"cluster": "test", "user": name, "namespace": namespace}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "contexts": [{"name": "test", "context": context}],
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": name, "user": {"token": token}}],
        }
        path = self.folder / f"{name}.kubeconfig"
        path.touch(0o600)
        path.write_text(json.dumps(config))
        return path

    def run(self, *command, stdin=None, check=True):
        """kubectl or helm, as the administrator."""
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(self.folder),
            "KUBECONFIG": str(self.kubeconfig),
        }
        argv = list(map(str, command))
        done = subprocess.run(argv, input=stdin, env=environment, capture_output=True, text=True)
        assert not (check and done.returncode), f"{' '.join(argv)}\n{done.stdout}{done.stderr}"
        return done

    def add_crds(self, crds):
        path = self.api.path("CustomResourceDefinition")
        names = [self.api.request("POST", path, crd)["metadata"]["name"] for crd in crds]

        def are_served():
            found = (self.api.get("CustomResourceDefinition", name) for name in names)
            return all(
                any(each["type"] == "Established" and each["status"] == "True" for each in states)
                for states in (dig(crd, "status.conditions") or () for crd in found)
            )

        wait_for(are_served, "the CRDs")

    def start_api_server(self):
        key, certificate, tokens = (self.folder / name for name in ("tls.key", "tls.crt", "tokens"))
        self.certificate.private_key_pem.write_to_path(key)
        self.certificate.cert_chain_pems[0].write_to_path(certificate)
        tokens.write_text(f"{self.api.token},admin,admin,system:masters\n")
        client, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self._stack.callback(shutil.rmtree, self.folder / "etcd", ignore_errors=True)
        self._start(
            "etcd",
            data_dir=self.folder / "etcd",
            unsafe_no_fsync="true",
            listen_client_urls=client,
            advertise_client_urls=client,
            listen_peer_urls=peer,
            initial_advertise_peer_urls=peer,
            initial_cluster=f"default={peer}",
        )
        self._start(
            "kube-apiserver",
            etcd_servers=client,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            secure_port=self.port,
            endpoint_reconciler_type="none",  # a loopback address may not back a Service
            tls_cert_file=certificate,
            tls_private_key_file=key,
            authorization_mode="RBAC",
            token_auth_file=tokens,
            service_account_issuer=self.api.server,
            service_account_key_file=certificate,
            service_account_signing_key_file=key,
            service_cluster_ip_range="10.96.0.0/24",
            kubelet_preferred_address_types="InternalIP",
            disable_admission_plugins="TaintNodesByCondition",
            enable_admission_plugins="OwnerReferencesPermissionEnforcement",
            enable_priority_and_fairness="false",
        )
        self._wait(lambda: self.api.request("GET", "/readyz"), "the API server")

    def start_controllers(self):
        """After the CRDs: the garbage collector looks for new kinds only every 30 seconds."""
        common = {
            "kubeconfig": self.kubeconfig,
            "secure_port": 0,
            "leader_elect": "false",
            "kube_api_qps": 500,
            "kube_api_burst": 500,
        }
        self._start(
            "kube-controller-manager",
            controllers=_CONTROLLERS,
            root_ca_file=self.ca_file,
            flex_volume_plugin_dir=self.folder / "plugins",
            pvclaimbinder_sync_period="3s",
            **common,
        )
        self._start("kube-scheduler", **common)
        self._wait(lambda: self.api.get("ServiceAccount", "default", "default"), "the controllers")

    def _start(self, program, **flags):
        argv = [program, *(f"--{name.replace('_', '-')}={value}" for name, value in flags.items())]
        environment = {"PATH": os.environ["PATH"], "GOGC": "400"}  # memory is cheaper than CPU
        with (self.folder / f"{program}.log").open("wb") as log:
            process = subprocess.Popen(argv, env=environment, stdout=log, stderr=log)
        self._daemons[program] = self._stack.enter_context(process)
        self._stack.callback(process.kill)

    def _wait(self, ask, what):
        def answers():
            for program, process in self._daemons.items():
                assert process.poll() is None, (self.folder / f"{program}.log").read_text()[-2000:]
            with contextlib.suppress(ApiError, urllib3.exceptions.HTTPError):
                return ask()

        wait_for(answers, what, seconds=240)
