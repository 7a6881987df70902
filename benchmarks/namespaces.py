"""Simulated hosts on one Linux machine, each with a network namespace and a private disk."""

import contextlib
import os
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

SWITCH_ADDRESS = "10.77.0.1"
_PACKAGE_ROOT = Path(__file__).resolve().parent.parent
# The bind mount hides the directory that contains the data and the other hosts' disks.
_MOUNT_AND_EXEC = 'mount --bind "$1" "$2" && cd "$2/work" && shift 2 && exec "$@"'


def _run_ip(*arguments: str) -> None:
    subprocess.run(["ip", *arguments], check=True)


@contextlib.contextmanager
def _create_namespace(name: str) -> Iterator[str]:
    _run_ip("netns", "add", name)
    try:
        _run_ip("-n", name, "link", "set", "lo", "up")
        yield name
    finally:
        _run_ip("netns", "delete", name)


@dataclass(frozen=True)
class Host:
    name: str
    address: str
    switch: str
    """The namespace of the bridge."""
    directory: Path

    @property
    def namespace(self) -> str:
        return f"{self.switch}-{self.name}"

    @property
    def disk(self) -> Path:
        """The directory of the host's private files, outside its mount namespace."""
        return self.directory / "disks" / self.name

    def set_link(self, state: str) -> None:
        """Set the host's link at the bridge to `state`: "up" or "down"."""
        _run_ip("-n", self.switch, "link", "set", self.name, state)

    @contextlib.contextmanager
    def start_process(
        self, command: Sequence[str], stderr: IO[str], stdout: int | None = None
    ) -> Iterator[subprocess.Popen[str]]:
        for name in ("work", "tmp"):
            (self.disk / name).mkdir(parents=True, exist_ok=True)
        full_command = ["ip", "netns", "exec", self.namespace, "unshare", "--mount", "sh", "-c"]
        full_command += [_MOUNT_AND_EXEC, "sh", str(self.disk), str(self.directory), *command]
        environment = {"TMPDIR": str(self.directory / "tmp"), "PYTHONPATH": str(_PACKAGE_ROOT)}
        with subprocess.Popen(
            full_command, env=os.environ | environment, text=True, stdout=stdout, stderr=stderr
        ) as process:
            try:
                yield process
            finally:
                process.kill()


@contextlib.contextmanager
def create_network(names: Sequence[str], directory: Path) -> Iterator[dict[str, Host]]:
    """Yield a host for each of `names`, connected by a bridge with no external route."""
    with contextlib.ExitStack() as stack:
        switch, hosts = stack.enter_context(_create_namespace(f"streampca-{os.getpid()}")), {}
        _run_ip("-n", switch, "link", "add", "switch", "up", "type", "bridge")
        _run_ip("-n", switch, "address", "add", f"{SWITCH_ADDRESS}/24", "dev", "switch")
        for host_number, name in enumerate(names, 2):
            address = f"{SWITCH_ADDRESS.rpartition('.')[0]}.{host_number}"
            hosts[name] = Host(name, address, switch, directory.resolve())
            namespace = stack.enter_context(_create_namespace(hosts[name].namespace))
            _run_ip(
                "-n",
                switch,
                "link",
                "add",
                name,
                "type",
                "veth",
                "peer",
                "eth0",
                "netns",
                namespace,
            )
            _run_ip("-n", switch, "link", "set", name, "master", "switch", "up")
            _run_ip("-n", namespace, "address", "add", f"{address}/24", "dev", "eth0")
            _run_ip("-n", namespace, "link", "set", "eth0", "up")
        yield hosts


@contextlib.contextmanager
def enter_namespace(namespace: str) -> Iterator[None]:
    """Move this thread, and any process that it starts, into the network `namespace`."""
    with open("/proc/thread-self/ns/net") as original, open(f"/run/netns/{namespace}") as target:
        os.setns(target, os.CLONE_NEWNET)
        try:
            yield
        finally:
            os.setns(original, os.CLONE_NEWNET)
