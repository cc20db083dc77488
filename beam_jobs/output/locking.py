"""Lets only one run at a time write to an output.

A local folder is locked through the kernel. An object store has no such lock, and neither have some
network file systems, so a run holds a lease there: a small file that it renews while it works.
"""

import contextlib
import dataclasses
import errno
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
from shardmill.storage import is_local, join, retries

LEASE_SECONDS = 60
# Nobody renews the lease of a run whose launcher has exited, as a Flex Template's does.
DETACHED_LEASE_SECONDS = 12 * 3600

_LEASES = ".shardmill-leases"
_LEASE_NAME = re.compile(r"[^.].*_\d+")  # a file manager may leave files of its own beside them


@dataclasses.dataclass(frozen=True)
class Lease:
    """A small file that claims an output. Its name says for how many seconds a write holds.

    Each run writes its own lease and then looks for others, so two runs cannot both find that they
    are alone. All times come from the store, so the clocks of the machines do not matter.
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
        """Starts the term anew. A lease that another run has removed is not written again."""
        if self.exists():
            self.write()

    def check(self) -> None:
        """Renews the lease, and raises `JobError` unless the output still belongs to this run.

        Renewing comes first, because another run could take an expired lease just after the check.
        """
        self.renew()
        self.check_is_alone()

    def check_before_retry(self) -> None:
        """Fails a request that has waited for the store, if the lease was lost in that time.

        The error is an `OSError`, so that a commit still finds out whether its first try worked.
        """
        try:
            self.check()
        except JobError as error:
            reason = "another run took the output over while the store was unavailable"
            raise OSError(errno.EBUSY, reason, self.output) from error

    def check_is_alone(self) -> None:
        """Removes expired leases, and raises `JobError` unless only this lease is left."""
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
        """Deletes the lease. If that fails, the lease is left to expire."""
        try:
            storage.delete(self.path)
        except OSError as error:  # raising it would hide how the run itself ended
            LOGGED.notice(f"the lease {self.path} is left to expire: {error.strerror or error}")
        storage.remove_empty_folders(self.output, [join(_LEASES, self.name)])


def _leases_of(output: str) -> dict[str, storage.Entry]:
    found = storage.walk(join(output, _LEASES))
    return {f.path: f for f in found if _LEASE_NAME.fullmatch(f.path.rpartition("/")[2])}


@contextlib.contextmanager
def locked(output: str, detached: bool = False) -> Iterator[Lease | None]:
    """Locks the output for the block, and yields the lease, or None if a file lock is enough.

    In the block, requests wait for a store that is unavailable.

    Args:
        output: The output folder.
        detached: Take a long lease and keep it after the block, for a run that goes on without us.

    Raises:
        JobError: Another run is writing to the output.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(retries.waiting())
        has_lock = is_local(output) and stack.enter_context(_file_lock(output))
        if not has_lock or detached:
            yield stack.enter_context(_leased(output, detached))
            return
        if _leases_of(output):  # a detached run may hold a lease and no file lock
            with _leased(output, detached=False):
                pass
        yield None


@contextlib.contextmanager
def _file_lock(output: str) -> Iterator[bool]:
    """Locks a local folder, and yields False if its file system has no locks.

    The kernel drops the lock when the process ends, however it ends.
    """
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
        with retries.waiting(before_retry=lease.check_before_retry):
            yield lease
        keep = detached
    finally:
        ended.set()
        renewer.join()
        if not keep:
            lease.release()
