"""A stand-in for the kubelets of two nodes. A Job's pod is run, and any other only looks so."""

import collections
import signal
import threading
import traceback

import urllib3

from tests.support.kube.api import ApiError, Controller, dig
from tests.support.kube.container import Container, NotYetError
from tests.support.kube.csi import now

NODES = ("node-1", "node-2")


class Kubelet(Controller):
    def __init__(self, plane, storage, port):
        super().__init__(plane.api, {"Pod": self._pod})
        self._plane, self._storage = plane, storage
        self._runs = {}
        self._running = collections.Counter()
        self._counting = threading.Lock()
        self.reset()
        room = {"cpu": "64", "memory": "256Gi", "pods": "1000", "ephemeral-storage": "1Ti"}
        status = {
            "capacity": room,
            "conditions": [{"type": "Ready", "status": "True"}],
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": port}},
        }
        for node in NODES:
            labels = {"kubernetes.io/hostname": node, "kubernetes.io/os": "linux"}
            self.api.create("Node", node, metadata={"labels": labels}, status=status)

    def reset(self):
        self.pretend = None
        """`pretend(pod, stopped)` runs in place of a container, and returns its exit status and
        termination message. It may wait for `stopped`, an Event. If it returns None, the real
        container runs after all."""
        self.is_holding = False
        """While it is, no pod starts."""
        self.started = []
        """The pods of Jobs, as they were."""
        self.most_at_once = collections.Counter()
        """For each node."""

    def log(self, name, namespace):
        path = self._plane.folder / "pods" / namespace / name / "log"
        return path.read_text(errors="replace") if path.exists() else ""

    def kill(self, pod):
        """As the kernel does when memory runs out. Returns once it is dead."""
        run = self._runs[pod["metadata"]["uid"]]
        run.stopped.set()
        while run.thread.is_alive():
            run.container.send(signal.SIGKILL)
            run.thread.join(0.05)

    def describe_unfinished(self):
        """For a test that failed. It aborts their containers, which then log their stacks."""
        for pod in self.api.list("Pod"):
            metadata = pod["metadata"]
            if dig(pod, "status.phase") in ("Pending", "Running"):
                if run := self._runs.get(metadata["uid"]):
                    run.container.send(signal.SIGABRT)
                    run.thread.join(5)
                yield f"{metadata['name']} on {dig(pod, 'spec.nodeName')}: {pod['status']}"
                yield self.log(metadata["name"], metadata["namespace"])[-4000:]

    def __exit__(self, *_):
        super().__exit__()
        for uid in list(self._runs):
            self.kill({"metadata": {"uid": uid}})

    def _pod(self, pod):
        metadata = pod["metadata"]
        if "nodeName" not in pod["spec"]:
            return
        run = self._runs.get(metadata["uid"])
        if "deletionTimestamp" in metadata:
            self._end(pod, run)
        elif run or self.is_holding or dig(pod, "status.phase") != "Pending":
            return
        elif any(owner["kind"] == "Job" for owner in metadata.get("ownerReferences", ())):
            folder = self._plane.folder / "pods" / metadata["namespace"] / metadata["name"]
            folder.mkdir(parents=True, exist_ok=True)
            container = Container(self._plane, self._storage, pod, folder, self._plane.folder)
            run = self._runs[metadata["uid"]] = _Run(container, self._run, pod)
            run.thread.start()
        else:
            self._report(pod, "Running", {"running": {"startedAt": now()}})

    def _end(self, pod, run):
        metadata = pod["metadata"]
        grace = metadata["deletionGracePeriodSeconds"]
        if run and run.thread.is_alive():
            run.stop(grace)
        elif grace:
            if dig(pod, "status.phase") in ("Pending", "Running"):
                self._report(pod, "Failed", {"terminated": {"exitCode": 143, "reason": "Error"}})
            options = {"gracePeriodSeconds": 0, "preconditions": {"uid": metadata["uid"]}}
            self.api.delete("Pod", metadata["name"], metadata["namespace"], **options)

    def _run(self, pod, run):
        node, began = pod["spec"]["nodeName"], now()
        with self._counting:
            self.started.append(pod)
            self._running[node] += 1
            self.most_at_once[node] = max(self.most_at_once[node], self._running[node])
        try:
            status, message = self._execute(pod, run)
        except BaseException:  # pytest's own failures too
            status, message = 128, traceback.format_exc()
            if not run.stopped.is_set():
                self.errors.append(message)
        with self._counting:
            self._running[node] -= 1
        ended = {"exitCode": status, "message": message, "startedAt": began, "finishedAt": now()}
        ended["reason"] = "Error" if status else "Completed"
        self._report(pod, "Failed" if status else "Succeeded", {"terminated": ended})

    def _execute(self, pod, run):
        def on_start():
            self._report(pod, "Running", {"running": {"startedAt": now()}})

        if pretend := self.pretend:
            on_start()
            if outcome := pretend(pod, run.stopped):
                return outcome
        while not run.stopped.is_set():
            try:
                return run.container.run(on_start)
            except (NotYetError, ApiError) as error:  # as in a namespace that is being deleted
                waiting = {"reason": "CreateContainerConfigError", "message": str(error)}
                self._report(pod, "Pending", {"waiting": waiting})
                run.stopped.wait(0.5)
        return 137, ""

    def _report(self, pod, phase, state):
        is_ready = phase == "Running"
        common = {"state": state, "ready": is_ready, "restartCount": 0, "imageID": ""}
        status = {
            "phase": phase,
            "startTime": pod["metadata"]["creationTimestamp"],
            "conditions": [{"type": "Ready", "status": str(is_ready)}],
            "containerStatuses": [
                {"name": each["name"], "image": each["image"], **common}
                for each in pod["spec"]["containers"]
            ],
        }
        while not self._stopped.is_set():
            try:
                return self.update("Pod", pod, status=status)
            except ApiError as error:
                if error.status < 429:  # it was deleted by force
                    break
            except urllib3.exceptions.HTTPError:
                pass
            self._stopped.wait(0.5)  # as a kubelet does, until the API server has it
        return None


class _Run:
    def __init__(self, container, work, pod):
        self.container = container
        self.stopped = threading.Event()
        self.thread = threading.Thread(target=work, args=[pod, self], daemon=True)

    def stop(self, grace):
        if not self.stopped.is_set():
            self.stopped.set()
            self.container.send(signal.SIGTERM)
            timer = threading.Timer(grace, self.container.send, [signal.SIGKILL])
            timer.daemon = True
            timer.start()
