"""A Ray cluster whose nodes are namespaces, each with its own address, processes and files.

A bridge joins them to the test's own network namespace, which has no route out.
"""

import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

import psutil

from tests.support.namespace import ray_environment, require_isolation
from tests.support.server import wait_for

SUBNET = "192.0.2"  # reserved for examples
RAY = Path(sys.executable).with_name("ray")
_BRIDGE = "nodes"
_STORE_BYTES = 10**8
# `ray start` makes no worker in `ray_environment`, so this makes one as `ray.cluster_utils` does.
# It is the class that `ray start --block` runs, and has the same handler of SIGTERM.
_WORKER = f"""
import signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
own, head = sys.argv[1:]
sizes = dict(num_cpus=1, object_store_memory={_STORE_BYTES})
Node(RayParams(node_ip_address=own, gcs_address=head, node_manager_port=0, **sizes), head=False)
print("Ray runtime started")
signal.pause()
"""


def ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True)


class Node:
    """Its `files` are at `network.own` for its own processes, and no other node has them there."""

    def __init__(self, network, number):
        self.address = f"{SUBNET}.{number}"
        self.files = network.folder / f"node{number}"
        self.files.mkdir()
        self._network = network
        self._link = f"node{number}"
        self._started = []
        script = f"""
            mount --bind {self.files} {network.own} && mount -t tmpfs shm /dev/shm &&
            mount --bind /dev/null /etc/resolv.conf && echo && while :; do sleep 1; done"""
        spaces = ["--net", "--mount", "--pid", "--mount-proc", "--fork", "--kill-child"]
        self._unshare = subprocess.Popen(
            ["unshare", *spaces, "sh", "-c", script], stdout=subprocess.PIPE
        )
        with self._unshare.stdout as ready:
            assert ready.readline()
        (self._init,) = psutil.Process(self._unshare.pid).children()
        ip(f"link add name {self._link} type veth peer name eth0 netns {self._init.pid}")
        ip(f"link set dev {self._link} master {_BRIDGE} up")
        for step in ("link set lo up", f"addr add {self.address}/24 dev eth0", "link set eth0 up"):
            assert self.start("ip", "ip", *step.split()).wait() == 0

    def start(self, log, *command, **variables):
        """Runs a command in `network.own`. Returns the `nsenter` that is its parent."""
        enter = ["nsenter", "--target", self._init.pid, "--net", "--mount", "--pid"]
        enter += ["env", "--chdir", self._network.own]
        environment = self._network.environment | variables
        with (self.files / f"{log}.log").open("w") as file:
            process = subprocess.Popen(
                list(map(str, [*enter, *command])), stdout=file, stderr=file, env=environment
            )
        self._started.append(process)
        return process

    def start_ray(self, *command):
        self._ray = self.start("ray", *command)

        def has_started():
            log = (self.files / "ray.log").read_text()
            assert self._ray.poll() is None, log
            return "Ray runtime started" in log

        wait_for(has_started, timeout_s=300, pause_s=0.2)

    def processes(self):
        def space(process):
            with suppress(OSError):
                return Path(f"/proc/{process.pid}/ns/pid").readlink()

        own = space(self._init)
        return [each for each in psutil.Process().children(recursive=True) if space(each) == own]

    def unroutable(self):
        """How often its processes have tried to reach an address beyond the bridge."""
        names, values = Path(f"/proc/{self._init.pid}/net/snmp").read_text().splitlines()[:2]
        return int(dict(zip(names.split(), values.split(), strict=True))["OutNoRoutes"])

    def cut(self):
        """Its packets vanish, while its link stays up, so connections hang at both ends."""
        ip(f"link set dev {self._link} nomaster")

    def drain(self):
        """Sends Ray a SIGTERM, as Kubernetes does, and waits until it has ended."""
        terminate_child(self._ray)
        self._ray.wait()

    def vacate(self):
        """Drains it with no deadline, so Ray starts each replica's replacement first."""
        drain = ["drain-node", "--reason=DRAIN_NODE_REASON_PREEMPTION", "--reason-message=upkeep"]
        (raylet,) = (each for each in self.processes() if each.name() == "raylet")
        (node_id,) = (each for each in raylet.cmdline() if each.startswith("--node_id="))
        drain += [node_id.replace("_", "-"), f"--address={self._network.head.address}:6379"]
        assert self.start("drain", RAY, *drain).wait() == 0

    def kill_ray(self):
        """Its kernel stays, and so refuses connections."""
        for process in self.processes():
            if process != self._init:
                with suppress(psutil.NoSuchProcess):
                    process.kill()

    def close(self):
        """The end of a namespace's first process kills all the others."""
        with suppress(psutil.NoSuchProcess):
            self._init.kill()
        for process in (*self._started, self._unshare):
            process.wait()
        self._network.nodes.remove(self)


def terminate_child(nsenter):
    """`nsenter` passes no signal on."""
    for child in psutil.Process(nsenter.pid).children():
        child.terminate()


class Network:
    """The head runs no replica, and each other node has the CPU for one."""

    def __init__(self, folder, own, model):
        self.folder = folder
        self.own = own
        self._model = model
        self.nodes = []
        self.environment = ray_environment(folder) | {
            "RAY_TMPDIR": str(self.own),
            "HF_HUB_OFFLINE": "1",
            "PYTHONUNBUFFERED": "1",
            "RAY_agent_register_timeout_ms": "300000",  # All the nodes share the same few cores.
        }
        self._numbers = count(10)

    def start_head(self):
        subprocess.run([RAY, "get-auth-token", "--generate"], env=self.environment, check=True)
        self.head = self._node()
        options = ["--head", "--block", f"--node-ip-address={self.head.address}", "--num-cpus=0"]
        options += ["--include-dashboard=false", "--disable-usage-stats"]
        self.head.start_ray(RAY, "start", *options, f"--object-store-memory={_STORE_BYTES}")

    def add_node(self):
        node = self._node()
        node.start_ray(sys.executable, "-c", _WORKER, node.address, f"{self.head.address}:6379")
        return node

    def node_of(self, url):
        (node,) = (each for each in self.nodes if url.startswith(f"http://{each.address}:"))
        return node

    def _node(self):
        """It has its own copy of the model, at `own/model`."""
        self.nodes.append(node := Node(self, next(self._numbers)))
        shutil.copytree(self._model, node.files / "model")
        return node


@contextmanager
def ray_network(folder, model):
    require_isolation("Ray")
    with ExitStack() as stack:
        own = stack.enter_context(tempfile.TemporaryDirectory())  # short enough for sockets
        ip(f"link add name {_BRIDGE} type bridge")
        stack.callback(ip, f"link delete dev {_BRIDGE}")
        ip(f"addr add {SUBNET}.1/24 dev {_BRIDGE}")
        ip(f"link set dev {_BRIDGE} up")
        network = Network(folder, Path(own), model)
        try:
            network.start_head()
            yield network
        finally:
            for node in list(network.nodes):
                node.close()
