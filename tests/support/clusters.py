"""torchrun agents and a two-node Ray cluster, which speak on loopback and to nothing else."""

import os
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

_PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
QUIET_RAY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray to loopback
    "RAY_AUTH_MODE": "disabled",
}


@contextmanager
def _started(command, **options):
    """A process, which ends with the block, and all of its descendants too."""
    with subprocess.Popen([sys.executable, *map(str, command)], **options) as process:
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                if process.poll() is None:
                    family = psutil.Process(process.pid).children(recursive=True)
                    process.kill()
                    for member in family:
                        with suppress(psutil.NoSuchProcess):
                            member.kill()


@contextmanager
def torchrun_agents(*arguments, nodes=2):
    """Agents that each run `-m ckptreg ARGUMENTS` as one rank."""
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as stack:
        agents = []
        for node in range(nodes):
            place = [f"--nnodes={nodes}", f"--node-rank={node}", "--master-addr=127.0.0.1"]
            place.append(f"--master-port={listener.getsockname()[1]}")
            launcher = ["-m", "torch.distributed.run"] if node else [__file__, listener.fileno()]
            command = [*launcher, *place, "-m", "ckptreg", *arguments]
            passed = [] if node else [listener.fileno()]
            agents.append(
                stack.enter_context(_started(command, env=environment, pass_fds=passed, **_PIPES))
            )
        listener.close()
        yield agents


@contextmanager
def ray_cluster():
    """The cluster's parent process, and the environment in which a driver finds it."""
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch:  # a socket's path must be short
        environment = {**os.environ, **QUIET_RAY, "RAY_TMPDIR": scratch}
        environment.pop("RAY_ADDRESS", None)
        address = Path(scratch) / "address"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with _started([__file__, address], env=environment, **pipes) as process:
            assert b"ready\n" in process.stdout, "Ray did not start"
            yield psutil.Process(process.pid), {**environment, "RAY_ADDRESS": address.read_text()}
            process.communicate(timeout=60)


def _first_agent(descriptor, *arguments):
    """torchrun's store would listen on every interface. It shares one that is there already."""
    from torch.distributed import TCPStore, run

    listener = socket.socket(fileno=os.dup(int(descriptor)))
    port = listener.getsockname()[1]
    listener.close()
    options = {"is_master": True, "multi_tenant": True, "master_listen_fd": int(descriptor)}
    _store = TCPStore("127.0.0.1", port, **options)
    run.main(arguments)


def _ray_nodes(address):
    from unittest import mock

    from ray.cluster_utils import Cluster

    # Even with the dashboard and usage statistics off, the dashboard's process would ask cloud
    # metadata services where it is. So it is never started, and no accelerator is looked for.
    with (
        mock.patch("ray._private.node.Node.start_api_server"),
        mock.patch("ray._private.accelerators.get_all_accelerator_resource_names", list),
    ):
        cluster = Cluster(enable_token_auth=False)
        node = {"node_ip_address": "127.0.0.1", "object_store_memory": 80 << 20}
        cluster.add_node(include_dashboard=False, no_monitor=True, **node)
        cluster.add_node(**node)
    Path(address).write_text(cluster.address)
    print("ready", flush=True)
    sys.stdin.read()
    cluster.shutdown()


if __name__ == "__main__":
    sys.path.pop(0)
    (_first_agent if sys.argv[1].isdecimal() else _ray_nodes)(*sys.argv[1:])
