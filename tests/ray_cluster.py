"""A real Ray cluster of one-CPU nodes, in a network namespace that has only loopback (Linux)."""

import fcntl
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import tempfile
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from blockscale.writing.ray.connection import loopback_environment

_SET_FLAGS, _UP = 0x8914, 1
_LISTENING = "0A"


class Loopback:
    """The namespace. Whatever still runs in it at the end is killed."""

    def __enter__(self):
        self._holder = _started(["unshare", "--map-root-user", "--net", sys.executable, __file__, "hold"])
        if not self._holder.stdout.readline():
            raise OSError("this user may not make a network namespace")
        self._proc = Path(f"/proc/{self._holder.pid}")
        self._name = (self._proc / "ns/net").readlink()
        assert self._name != Path("/proc/self/ns/net").readlink()
        return self

    def __exit__(self, *error):
        for pid in self.processes():
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self._holder.communicate()

    def enter(self, *command):
        entry = "nsenter", "--target", self._holder.pid, "--user", "--net", "--preserve-credentials"
        return [str(part) for part in (*entry, *command)]

    def processes(self):
        """Each one's command line, by its id."""
        found = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if (folder / "ns/net").readlink() == self._name:
                    found[int(folder.name)] = (folder / "cmdline").read_text().replace("\0", " ").strip()
        return found

    def listening_hosts(self):
        """As the kernel's tables spell them."""
        tables = [path.read_text().splitlines()[1:] for path in self._proc.glob("net/tcp*")]
        rows = [line.split() for table in tables for line in table]
        return {row[1].partition(":")[0] for row in rows if row[3] == _LISTENING}

    def attempts_to_leave(self):
        """Connections and packets for which there was no route."""
        names, counts = (line.split() for line in (self._proc / "net/snmp").read_text().splitlines()[:2])
        return int(counts[names.index("OutNoRoutes")])


class Cluster:
    """A head with no CPU, so that all work goes to other nodes."""

    def __init__(self, namespace, home):
        self.environment = os.environ | loopback_environment(home)
        self.environment["RAY_worker_niceness"] = "0"  # or tests that run beside these starve them
        command = namespace.enter(sys.executable, __file__, "serve")
        self._server = _started(command, env=self.environment)
        self.address = self._server.stdout.readline().strip()
        assert self.address, "Ray did not start"

    def add_node(self, **variables):
        """The id of its raylet's process."""
        return int(self._ask("add", variables))

    def kill_node(self, raylet):
        self._ask("kill", raylet)

    def close(self):
        """The namespace ends the nodes."""
        with self._server:
            self._server.kill()

    def _ask(self, *request):
        print(json.dumps(request), file=self._server.stdin, flush=True)
        return self._server.stdout.readline()


@contextmanager
def running_cluster():
    # Short, since Ray puts sockets below it.
    home = tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True)
    with home, Loopback() as namespace, closing(Cluster(namespace, Path(home.name))) as cluster:
        yield namespace, cluster


def _started(command, **options):
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, **options)


def _hold():
    with socket.socket() as control:
        fcntl.ioctl(control, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    print("up", flush=True)
    sys.stdin.read()


def _serve():
    from ray.cluster_utils import Cluster as RayCluster

    cluster, nodes = RayCluster(), {}
    common = {"num_gpus": 0, "object_store_memory": 2**28}
    cluster.add_node(num_cpus=0, include_dashboard=False, **common)
    print(cluster.address, flush=True)
    for verb, argument in map(json.loads, sys.stdin):
        if verb == "add":
            node = cluster.add_node(num_cpus=1, env_vars=argument, **common)
            argument = node.all_processes["raylet"][0].process.pid
            nodes[argument] = node
        else:
            cluster.remove_node(nodes.pop(argument), allow_graceful=False)
        print(argument, flush=True)
    cluster.shutdown()


if __name__ == "__main__":
    {"hold": _hold, "serve": _serve}[sys.argv[1]]()
