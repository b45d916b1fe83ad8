"""A one-node Kubernetes on the private network: its control plane, containerd and a kubelet."""

import json
import secrets
import shutil
import subprocess
import tarfile
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from containers.machine import (
    ADDRESS,
    HERE,
    STORE,
    built_id,
    call,
    daemon,
    require,
    send_image,
    wait_for,
    with_private_mounts,
)

SERVICE = "10.96.0.1"  # where pods look for the API server. It listens there itself, so no kube-proxy is needed
NODE, IMAGE, PAUSE = "node", "localhost/nudgeflow:cpu", "localhost/pause:1"
PROGRAMS = ("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubelet", "kubectl", "containerd")
CONTAINERD = """
version = 2
root = "{store}/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt"]
[grpc]
address = "{socket}"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause}"
restrict_oom_score_adj = true
cni = {{bin_dir = "/usr/lib/cni", conf_dir = "{folder}/cni"}}
"""
NETWORK = {"cniVersion": "0.4.0", "name": "pods", "type": "bridge", "bridge": "pods", "isDefaultGateway": True}
NETWORK["ipam"] = {"type": "host-local", "subnet": "10.244.0.0/24"}
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "address": ADDRESS,
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "failSwapOn": False,
    "cgroupsPerQOS": False,
    "enforceNodeAllocatable": [],
    "evictionHard": {"memory.available": "1Mi"},
    "imageGCHighThresholdPercent": 100,
    "resolvConf": "",
}


class Kubectl:
    def __init__(self, config):
        self.config = config

    def __call__(self, *arguments, check=True, **options):
        command = ["kubectl", f"--kubeconfig={self.config}", f"--cache-dir={self.config.parent}/cache"]
        return call(*command, "--namespace=nudgeflow", *arguments, check=check, **options)

    def items(self, kind, *options):
        return json.loads(self("get", kind, "--output=json", *options).stdout)["items"]

    def create(self, **manifest):
        self("create", "--filename=-", input=json.dumps({"apiVersion": "v1", **manifest}))


@contextmanager
def cluster(folder):
    """Call it on the private network."""
    require(*PROGRAMS, "ctr", "busybox", "openssl", "/usr/lib/cni/bridge")
    folder.mkdir()
    kubectl = Kubectl(folder / "kubeconfig")
    with ExitStack() as running:

        def start(name, *command):
            return running.enter_context(daemon(folder / f"{name}.log", *command, cwd=folder))

        _start_control_plane(folder, kubectl, start)
        socket = Path(running.enter_context(tempfile.TemporaryDirectory()), "containerd.sock")
        call("iptables", "--append", "FORWARD", "--in-interface", "pods", "--jump", "ACCEPT")  # Docker drops the rest
        (folder / "cni").mkdir()
        (folder / "cni/pods.conf").write_text(json.dumps(NETWORK))
        (folder / "containerd.toml").write_text(
            CONTAINERD.format(store=STORE, socket=socket, pause=PAUSE, folder=folder)
        )
        containerd = start("containerd", *with_private_mounts("containerd", "--config=containerd.toml"))
        wait_for(socket.exists, "containerd", 60)
        inside = ["nsenter", f"--target={containerd.pid}", "--mount"]
        ctr = [*inside, "ctr", f"--address={socket}", "--namespace=k8s.io"]
        _import_images(folder, ctr)
        running.callback(_remove_pods, ctr)
        (folder / "kubelet.json").write_text(json.dumps(KUBELET | {"containerRuntimeEndpoint": f"unix://{socket}"}))
        options = [f"--config={folder}/kubelet.json", f"--kubeconfig={kubectl.config}", f"--root-dir={folder}/kubelet"]
        start(
            "kubelet", *inside, shutil.which("kubelet"), *options, f"--hostname-override={NODE}", f"--node-ip={ADDRESS}"
        )
        wait_for(lambda: " Ready " in kubectl("get", "nodes").stdout, "the node", 180)
        yield kubectl


def _start_control_plane(folder, kubectl, start):
    token = secrets.token_hex()
    (folder / "tokens").write_text(f"{token},tester,1,system:masters\n")
    call("ip", "link", "add", "node", "type", "bridge")  # the kubelet wants its address on an interface of its own
    call("ip", "address", "add", f"{ADDRESS}/32", "dev", "node")
    call("ip", "address", "add", f"{SERVICE}/32", "dev", "lo")
    names = ["-subj", "/CN=kubernetes", "-addext", f"subjectAltName=IP:{SERVICE}"]
    call(
        "openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", "key", "-out", "crt", *names, cwd=folder
    )
    kubectl("config", "set-cluster", "test", f"--server=https://{SERVICE}", f"--certificate-authority={folder}/crt")
    kubectl("config", "set-credentials", "test", f"--token={token}")
    kubectl("config", "set-context", "test", "--cluster=test", "--user=test")
    kubectl("config", "use-context", "test")
    start("etcd", "etcd", "--unsafe-no-fsync")
    start(
        "api",
        *("kube-apiserver", "--etcd-servers=http://127.0.0.1:2379", "--secure-port=443", f"--bind-address={SERVICE}"),
        *(f"--advertise-address={SERVICE}", "--service-cluster-ip-range=10.96.0.0/24", "--authorization-mode=RBAC"),
        *("--tls-cert-file=crt", "--tls-private-key-file=key", "--token-auth-file=tokens"),
        *("--service-account-issuer=test", "--service-account-key-file=key", "--service-account-signing-key-file=key"),
        "--kubelet-preferred-address-types=InternalIP",
    )
    wait_for(lambda: kubectl("get", "--raw=/readyz", check=False).stdout == "ok", "the API server", 300)
    shared = [f"--kubeconfig={kubectl.config}", "--leader-elect=false", "--secure-port=0"]
    start("controller", "kube-controller-manager", *shared, "--root-ca-file=crt")
    start("scheduler", "kube-scheduler", *shared)


def _import_images(folder, ctr):
    held = call(*ctr, "images", "list", "--quiet").stdout.split()
    if PAUSE not in held:
        with tarfile.open(folder / "pause.tar", "w") as archive:
            archive.add(Path(shutil.which("busybox")).resolve(), "sleep")
        entry = 'ENTRYPOINT ["/sleep", "1000000"]'
        call(HERE / "podman", "import", f"--change={entry}", folder / "pause.tar", PAUSE)
        send_image(PAUSE, *ctr, "images", "import", "-")
    if built_id(IMAGE) not in held:
        send_image(IMAGE, *ctr, "images", "import", "-")


def _remove_pods(ctr):
    """They outlive the kubelet and containerd."""
    for kind, options in (("tasks", ["--force"]), ("containers", [])):
        if names := call(*ctr, kind, "list", "--quiet").stdout.split():
            subprocess.run([*ctr, kind, "delete", *options, *names], capture_output=True, timeout=300)
