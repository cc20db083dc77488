"""One run at a time on an output: a file lock where there is one, and a lease elsewhere."""

import contextlib
import dataclasses
import fcntl
import os
import re
import socket
import threading
import uuid
from collections.abc import Iterator

from beam_jobs.output.reporting import LOGGED
from schemas.errors import JobError
from shardmill import storage
from shardmill.storage import is_local, join

LEASE_SECONDS = 60
# Nobody renews the lease of a run whose launcher has exited, as a Flex Template's does.
DETACHED_LEASE_SECONDS = 12 * 3600

_LEASES = ".shardmill-leases"
_LEASE_NAME = re.compile(r"[^.].*_\d+")  # a file manager may leave files of its own beside them


@dataclasses.dataclass(frozen=True)
class Lease:
    """An object whose name says how long it holds after it was last written.

    Each run writes its own and then looks for others, so two cannot both find themselves alone.
    Times are the store's own, so the machines' clocks do not matter.
    """

    output: str
    name: str

    @property
    def path(self) -> str:
        return join(self.output, _LEASES, self.name)

    def write(self) -> None:
        with storage.create(self.path) as file:
            file.write(f"process {os.getpid()} on {socket.gethostname()}".encode())

    def exists(self) -> bool:
        return storage.exists(self.path)

    def renew(self) -> None:
        """One that another run has removed stays lost."""
        if self.exists():
            self.write()

    def check(self) -> None:
        """Raises `JobError` unless the output is still this run's, for the lease's whole term.

        It is renewed first. One that had run out unnoticed could be taken a moment later.
        """
        self.renew()
        self.check_is_alone()

    def check_is_alone(self) -> None:
        """Raises `JobError` unless this is the only live lease. Removes those that expired."""
        leases = _leases_of(self.output)
        if self.path not in leases:
            raise JobError(f"{self.output}: this run's lease expired and another run took over.")
        now = leases.pop(self.path).modified
        for other in leases.values():
            left = other.modified + int(other.path.rpartition("_")[2]) - now
            if left > 0:
                raise JobError(
                    f"{self.output}: another run is writing here. If it has died, its lease "
                    f"{other.path} expires in {left:.0f} s, or can be deleted."
                )
            storage.delete(other.path)

    def release(self) -> None:
        try:
            storage.delete(self.path)
        except OSError as error:  # which must not hide how the run ended
            LOGGED.notice(f"the lease {self.path} is left to expire: {error.strerror or error}")
        storage.remove_empty_folders(self.output, [join(_LEASES, self.name)])


def _leases_of(output: str) -> dict[str, storage.Entry]:
    found = storage.walk(join(output, _LEASES))
    return {f.path: f for f in found if _LEASE_NAME.fullmatch(f.path.rpartition("/")[2])}


@contextlib.contextmanager
def locked(output: str, detached: bool = False) -> Iterator[Lease | None]:
    """Holds the output, and yields the lease if one is used. A `detached` one is kept after."""
    with contextlib.ExitStack() as stack:
        has_lock = is_local(output) and stack.enter_context(_file_lock(output))
        if not has_lock or detached:
            yield stack.enter_context(_leased(output, detached))
            return
        if _leases_of(output):  # of a run that holds no file lock
            with _leased(output, detached=False):
                pass
        yield None


@contextlib.contextmanager
def _file_lock(output: str) -> Iterator[bool]:
    """The kernel drops the lock with its process. Yields False where folders cannot be locked."""
    existed = os.path.isdir(output)
    os.makedirs(output, exist_ok=True)
    descriptor = os.open(output, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # A failing first run removes the folder again, perhaps just now.
            busy, supported = not os.path.samestat(os.fstat(descriptor), os.stat(output)), True
        except (BlockingIOError, FileNotFoundError):
            busy = supported = True
        except OSError:  # as on NFS
            busy = supported = False
        if busy:
            raise JobError(f"{output}: another run is writing here. Try again when it has ended.")
        try:
            yield supported
        finally:
            if not existed:
                with contextlib.suppress(OSError):
                    os.rmdir(output)  # only if nothing was written
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _leased(output: str, detached: bool) -> Iterator[Lease]:
    lease = Lease(
        output, f"{uuid.uuid4().hex}_{DETACHED_LEASE_SECONDS if detached else LEASE_SECONDS}"
    )
    ended = threading.Event()

    def renew() -> None:
        while not ended.wait(LEASE_SECONDS / 4):
            with contextlib.suppress(Exception):  # whatever the store said, the next try may work
                lease.renew()

    renewer = threading.Thread(target=renew, daemon=True)
    lease.write()
    renewer.start()
    keep = False
    try:
        lease.check_is_alone()
        yield lease
        keep = detached
    finally:
        ended.set()
        renewer.join()
        if not keep:
            lease.release()
