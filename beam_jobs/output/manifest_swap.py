"""The moment of the commit: writes the manifest, and finds out whether the write took effect."""

import contextlib

from schemas.errors import JobError, UnknownOutcomeError
from shardmill import storage
from shardmill.commands import process
from shardmill.format.manifest import MANIFEST_NAME
from shardmill.storage import is_local, join


class ChangedError(JobError):
    """Someone else has replaced the output's manifest since this run was planned."""

    def __str__(self) -> str:
        return f"{self.args[0]} was changed during this run, so it publishes nothing."


class ManifestSwap:
    """Replaces the manifest that the folder had when this object was made.

    On an object store the write is conditional, so it fails if another manifest has come since.

    Attributes:
        before: The bytes of that manifest, or None if there was none.
    """

    def __init__(self, folder: str, staging: str) -> None:
        self._folder, self._staging = folder, staging
        self._path = join(folder, MANIFEST_NAME)
        # The version is read first, so that it is never newer than the bytes.
        self._version = storage.version(self._path)
        self.before = self._read()

    def to(self, data: bytes) -> None:
        """Replaces the manifest by `data`.

        Raises:
            UnknownOutcomeError: The store stopped answering, so the write may have taken effect.
                After any other error, the manifest is not `data`.
        """
        try:
            self._write_and_confirm(data)
            self._report_committed()
        except KeyboardInterrupt:
            self._report_interrupted(data)
            raise

    def _report_committed(self) -> None:
        process.say_if_interrupted(
            f"The change to {self._folder} was committed. Run the same command again to clear up, "
            "but leave out --force if it had that."
        )

    def _report_interrupted(self, data: bytes) -> None:
        """Finds out whether an interrupted write of the manifest took effect."""
        with contextlib.suppress(OSError):
            if self._read() == data:
                self._report_committed()
                return
            if is_local(self._path):  # a request to a store may still be on its way
                return
        process.say_if_interrupted(
            f"It is not known whether the change to {self._folder} was committed. The old or the "
            "new data set is whole, and the same command finishes the work."
        )

    def _write_and_confirm(self, data: bytes) -> None:
        failure = None
        try:
            storage.replace_if(self._path, data, self._staging, self._version)
        except OSError as error:
            # It may have taken effect: if only the answer is lost, the retry is refused with 412.
            failure = error
        try:
            found = self._read()
        except OSError as error:
            if failure is None:
                return
            raise UnknownOutcomeError(
                f"{self._path}: it is not known whether the new data set is published. Writing it "
                f"gave no answer ({failure.strerror or failure}), and it cannot be read back. The "
                "old or the new data set is whole, and the same command finishes the work."
            ) from error
        if found == data:
            return
        if found != self.before:
            raise ChangedError(self._folder) from failure
        raise failure or JobError(
            f"{self._folder}: the new manifest does not read back as it was written, so nothing "
            "old is deleted. The same command continues the work."
        )

    def _read(self) -> bytes | None:
        try:
            return storage.read(self._path)
        except FileNotFoundError:
            return None
