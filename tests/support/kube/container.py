"""A pod's first container as a process: this tree's blockhaul, in namespaces made by bubblewrap.

It has the pod's volumes, environment, capabilities and service account. It shares the host's
network, is root, and has no cgroup.
"""

import base64
import contextlib
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import blockhaul
from tests.support.kube.api import dig
from tests.support.kube.csi import CLAIM, VOLUME, quantity

_SYSTEM = ("/usr", "/bin", "/lib", "/lib64", "/sys", "/etc/ld.so.cache", "/etc/ssl", "/etc/hosts")
_USUAL_CAPABILITIES = {"CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "MKNOD", "SETFCAP"}


class NotYetError(Exception):
    """Something that the pod names is missing. A kubelet waits for it."""


class Container:
    def __init__(self, plane, storage, pod, folder, shared):
        """`shared` are directories of the host that hostPath volumes may name."""
        self._plane, self._api, self._storage, self._shared = plane, plane.api, storage, shared
        self._pod, self._spec = pod, pod["spec"]["containers"][0]
        self._namespace = pod["metadata"]["namespace"]
        self._folder = folder
        self._pid = None

    def run(self, on_start):
        """Returns the exit status and the termination message."""
        message = self._folder / "termination-log"
        message.write_text("")
        with contextlib.ExitStack() as stack:
            environment = self._environment()
            options = ["--bind", message, self._spec["terminationMessagePath"]]
            options += [*self._mounts(stack), *self._privileges()]
            reader, writer = os.pipe()
            with (self._folder / "log").open("ab") as log:
                process = subprocess.Popen(
                    self._command([*options, "--info-fd", writer], environment),
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=[writer],
                )
            os.close(writer)
            with process, open(reader) as info:
                self._pid = os.pidfd_open(json.load(info)["child-pid"])
                on_start()
            pid, self._pid = self._pid, None
            os.close(pid)
        text = message.read_bytes()[-4096:]
        policy = self._spec["terminationMessagePolicy"]
        if process.returncode and not text and policy == "FallbackToLogsOnError":
            text = (self._folder / "log").read_bytes()[-2048:]
        return process.returncode, text.decode(errors="replace")

    def send(self, number):
        if self._pid is not None:
            with contextlib.suppress(OSError):
                signal.pidfd_send_signal(self._pid, number)

    def _command(self, options, environment):
        ours = (sys.base_prefix, sys.prefix, Path(blockhaul.__file__).parents[1])
        command = ["bwrap", "--unshare-pid", "--as-pid-1", "--unshare-uts", "--unshare-ipc"]
        command += ["--hostname", self._pod["spec"].get("hostname", self._pod["metadata"]["name"])]
        command += ["--die-with-parent", "--proc", "/proc", "--dev", "/dev", "--dir", "/tmp"]
        command += ["--chdir", "/", *options]
        for path in (*_SYSTEM, *ours):
            command += ["--ro-bind-try", path, path]
        if dig(self._spec, "securityContext.readOnlyRootFilesystem"):
            command += ["--remount-ro", "/"]
        words = [*self._spec.get("command", ["blockhaul"]), *self._spec.get("args", ())]
        expanded = (
            re.sub(r"\$\((\w+)\)", lambda name: environment.get(name[1], name[0]), word)
            for word in words
        )
        return [*map(str, command), *expanded]

    def _privileges(self):
        asked = dig(self._spec, "securityContext.capabilities", {})
        dropped = set(asked.get("drop", ()))
        kept = set() if "ALL" in dropped else _USUAL_CAPABILITIES - dropped
        names = [f"CAP_{name}" for name in kept | set(asked.get("add", ()))]
        return ["--cap-drop", "ALL", *(word for name in names for word in ("--cap-add", name))]

    def _environment(self):
        found = {
            "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin",
            "PYTHONPATH": str(Path(blockhaul.__file__).parents[1]),
            "PYTHONFAULTHANDLER": "1",
            "HOME": "/root",
            "AWS_EC2_METADATA_DISABLED": "true",
            "KUBERNETES_SERVICE_HOST": "127.0.0.1",
            "KUBERNETES_SERVICE_PORT": str(self._plane.port),
        }
        for source in self._spec.get("envFrom", ()):
            kind = "Secret" if "secretRef" in source else "ConfigMap"
            reference = source.get("secretRef") or source["configMapRef"]
            for name, value in self._data(kind, reference).items():
                found[source.get("prefix", "") + name] = value.decode()
        for variable in self._spec.get("env", ()):
            source = variable.get("valueFrom")
            value = self._value(source) if source else variable.get("value", "")
            if value is not None:
                found[variable["name"]] = value
        return found

    def _value(self, source):
        if field := dig(source, "fieldRef.fieldPath"):
            keyed = re.fullmatch(r"(.*)\['(.*)'\]", field)
            return (
                dig(self._pod, keyed[1], {}).get(keyed[2], "") if keyed else dig(self._pod, field)
            )
        if asked := source.get("resourceFieldRef"):
            amount = _amount(dig(self._spec["resources"], asked["resource"], "1024"))
            return str(-(-amount // (_amount(asked.get("divisor", "0")) or 1000)))
        kind = "Secret" if "secretKeyRef" in source else "ConfigMap"
        [reference] = source.values()
        value = self._data(kind, reference).get(reference["key"])
        if value is None and not reference.get("optional"):
            raise NotYetError(f"couldn't find key {reference['key']} in {kind} {reference['name']}")
        return value if value is None else value.decode()

    def _data(self, kind, reference):
        name = reference.get("name") or reference["secretName"]
        found = self._api.get(kind, name, self._namespace)
        if found is None and not reference.get("optional"):
            raise NotYetError(f'{kind.lower()} "{name}" not found')
        encoded = dig(found, "data" if kind == "Secret" else "binaryData", {})
        plain = {} if kind == "Secret" else dig(found, "data", {})
        data = {key: base64.b64decode(value) for key, value in encoded.items()}
        data |= {key: value.encode() for key, value in plain.items()}
        if "items" in reference:
            return {
                each["path"]: data[each["key"]]
                for each in reference["items"]
                if each["key"] in data
            }
        return data

    def _mounts(self, stack):
        volumes = {volume["name"]: volume for volume in self._pod["spec"].get("volumes", ())}
        for device in self._spec.get("volumeDevices", ()):
            handle, read_only = self._claimed(volumes[device["name"]])
            path = stack.enter_context(self._storage.attached(handle, read_only=read_only))
            yield from ("--dev-bind", path, device["devicePath"])
        for mount in sorted(self._spec.get("volumeMounts", ()), key=lambda each: each["mountPath"]):
            path = self._directory(volumes[mount["name"]], stack) / mount.get("subPath", "")
            yield from (
                "--ro-bind" if mount.get("readOnly") else "--bind",
                path,
                mount["mountPath"],
            )

    def _claimed(self, volume):
        source = volume["persistentVolumeClaim"]
        name = dig(self._api.get(CLAIM, source["claimName"], self._namespace), "spec.volumeName")
        if name is None:
            raise NotYetError(f"the PVC {source['claimName']} is not bound")
        handle = self._api.get(VOLUME, name)["spec"]["csi"]["volumeHandle"]
        return handle, source.get("readOnly", False)

    def _directory(self, volume, stack):
        if "persistentVolumeClaim" in volume:
            handle, read_only = self._claimed(volume)
            return stack.enter_context(self._storage.mounted(handle, read_only=read_only))
        if "hostPath" in volume:
            path = Path(volume["hostPath"]["path"])
            assert path.is_relative_to(self._shared), f"{path} is not the test's own"
            return path
        directory = self._folder / volume["name"]
        directory.mkdir(exist_ok=True)
        for source in dig(volume, "projected.sources", [volume]):
            for name, data in self._files(source).items():
                (directory / name).parent.mkdir(parents=True, exist_ok=True)
                (directory / name).write_bytes(data)
        return directory

    def _files(self, source):
        if asked := source.get("serviceAccountToken"):
            pod = {key: self._pod["metadata"][key] for key in ("name", "uid")}
            token = self._api.token_of(
                self._pod["spec"]["serviceAccountName"],
                self._namespace,
                audiences=[asked["audience"]] if asked.get("audience") else [],
                boundObjectRef={"apiVersion": "v1", "kind": "Pod", **pod},
            )
            return {asked["path"]: token.encode()}
        if items := dig(source, "downwardAPI.items"):
            return {item["path"]: self._value(item).encode() for item in items}
        if "secret" in source:
            return self._data("Secret", source["secret"])
        return self._data("ConfigMap", source["configMap"]) if "configMap" in source else {}


def _amount(text):
    """In thousandths."""
    return int(text[:-1]) if text.endswith("m") else quantity(text) * 1000
