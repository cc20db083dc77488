"""Simulates several hosts on one Linux machine, with namespaces.

Each host has its own network, processes and files. The hosts are joined by a bridge that lies in
one more namespace, so they can reach nothing but each other, and the machine's own network does
not change. Every namespace lasts only as long as a pipe from this process is open. Nothing is
therefore left behind, even if this process is killed.
"""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import psutil

_BOOT = Path(__file__).with_name("boot.sh")
_SYSTEM_FOLDERS = ("/bin", "/lib", "/lib64", "/sbin", "/usr")
_PATH = f"{Path(sys.executable).parent}:/usr/bin:/usr/sbin:/bin:/sbin"
_TIMEOUT_SECONDS = 240


def _output_of(command: Sequence[object], environment: Mapping[str, str]) -> str:
    arguments = list(map(str, command))
    done = subprocess.run(
        arguments, env=environment, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS
    )
    assert done.returncode == 0, f"{' '.join(arguments)} failed:\n{done.stderr}"
    return done.stdout


@contextlib.contextmanager
def _holding_namespaces(command: Sequence[object]) -> Iterator[int]:
    """Runs a command that prints "ready" and then reads its input to the end. Yields its id."""
    with subprocess.Popen(
        list(map(str, command)),
        env={"PATH": _PATH},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as holder:
        answer = holder.stdout.readline()
        assert answer == "ready\n", f"the namespaces could not be made: {answer}"
        yield holder.pid


class Program:
    """A command that runs in the background on a host."""

    def __init__(self, process: subprocess.Popen, log: Path) -> None:
        self._process = process
        self._log = log

    def is_running(self) -> bool:
        return self._process.poll() is None

    def output(self) -> str:
        return self._log.read_text()

    def wait(self) -> int:
        """Waits for the command to end, and returns its exit status."""
        return self._process.wait(_TIMEOUT_SECONDS)

    def kill(self) -> None:
        """Kills the command, which is the child of `nsenter`, and waits for its end."""
        if self.is_running():
            with contextlib.suppress(psutil.NoSuchProcess):
                for child in psutil.Process(self._process.pid).children():
                    child.kill()
        self.wait()


class Host:
    """One host of a `Network`.

    Attributes:
        files: The host's root folder, as this process can reach it.
    """

    def __init__(
        self, name: str, address: str, pid: int, environment: Mapping[str, str], logs: Path
    ) -> None:
        self.name = name
        self.address = address
        self.files = Path(f"/proc/{pid}/root")
        self._pid = pid
        self._environment = {"PATH": _PATH, "HOME": "/tmp", **environment}
        self._logs = logs
        self._programs: list[Program] = []
        self._enter = [
            *("nsenter", f"--target={pid}", "--preserve-credentials"),
            *("--user", "--net", "--mount", "--uts", "--ipc"),
            f"--pid=/proc/{pid}/ns/pid_for_children",
        ]

    def run(self, *command: object) -> str:
        """Runs a command that must succeed, and returns what it printed."""
        return _output_of([*self._enter, *command], self._environment)

    def start(self, *command: object) -> Program:
        """Starts a command, which ends with the host at the latest."""
        log = self._logs / f"{self.name}-{len(self._programs)}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                [*self._enter, *map(str, command)],
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        self._programs.append(Program(process, log))
        return self._programs[-1]

    def failed_connections(self) -> int:
        """Returns the kernel's count of the TCP connections that this host could not open."""
        lines = Path(f"/proc/{self._pid}/net/snmp").read_text().splitlines()
        names, values = (line.split() for line in lines if line.startswith("Tcp:"))
        return int(values[names.index("AttemptFails")])

    def undelivered_bytes(self, receiver: "Host") -> int:
        """Returns how many bytes this host has sent that the receiver has not acknowledged."""
        sockets = self.run("ss", "--no-header", "--tcp", "--numeric", "dst", receiver.address)
        send_queues = (line.split()[2] for line in sockets.splitlines())
        return sum(map(int, send_queues))


class Network(contextlib.ExitStack):
    """A bridge to which hosts can be added. Leaving the `with` block ends all of them.

    Args:
        folder: An empty folder, which gets the log of each program.
        software: The folders that the hosts may read, apart from the system's programs.
        environment: The environment variables of the hosts. They inherit none from this process.
    """

    def __init__(
        self, folder: Path, software: Sequence[Path | str], environment: Mapping[str, str]
    ) -> None:
        super().__init__()
        self.hosts: list[Host] = []
        self._folder = folder
        self._environment = environment
        # Sorting mounts a folder before the folders inside it, which it would otherwise hide.
        self._software = sorted({*map(str, software), *filter(os.path.isdir, _SYSTEM_FOLDERS)})

    def __enter__(self) -> "Network":
        script = "ip link add name switch up type bridge && echo ready && exec cat"
        command = ["unshare", "--map-root-user", "--net", "sh", "-c", script]
        pid = self.enter_context(_holding_namespaces(command))
        self._enter = ["nsenter", f"--target={pid}", "--preserve-credentials", "--user", "--net"]
        return self

    def add_host(self, name: str) -> Host:
        """Starts a host, and connects it to the bridge by a link that has the host's name."""
        root = self._folder / name
        root.mkdir()
        unshare = ["unshare", "--net", "--mount", "--uts", "--ipc", "--pid", "--kill-child"]
        boot = ["sh", _BOOT, name, root, *self._software]
        pid = self.enter_context(_holding_namespaces([*self._enter, *unshare, *boot]))
        address = f"10.0.0.{len(self.hosts) + 1}"
        host = Host(name, address, pid, self._environment, self._folder)
        self._link("add", "name", name, "type", "veth", "peer", "name", "eth0", "netns", pid)
        self._link("set", "dev", name, "master", "switch", "up")
        host.run("ip", "address", "add", f"{address}/24", "dev", "eth0")
        host.run("ip", "link", "set", "dev", "eth0", "up")
        host.run("ip", "link", "set", "dev", "lo", "up")
        self.hosts.append(host)
        return host

    @contextlib.contextmanager
    def cut_off(self, host: Host) -> Iterator[None]:
        """Drops all packets from and to a host until the block ends. No host is told."""
        self._link("set", "dev", host.name, "nomaster")
        try:
            yield
        finally:
            self._link("set", "dev", host.name, "master", "switch")

    def _link(self, *arguments: object) -> None:
        _output_of([*self._enter, "ip", "link", *arguments], {"PATH": _PATH})
