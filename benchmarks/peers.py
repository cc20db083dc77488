"""The peers: two of our jobs, written with other tools. They are kept outside this repository.

Several of these tools report usage, so each command here runs in a network with only loopback.
"""

import dataclasses
import os
from pathlib import Path

from benchmarks.release import ROOT

DEFAULT_FOLDER = ROOT.parent / "shared" / "peers"
_ENVIRONMENTS = {"litdata": "env-torch", "mosaic": "env-torch", "hf": "venv-hf"}
PEERS = tuple(_ENVIRONMENTS)
_ONLY_LOOPBACK = ("unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")


class NotInstalledError(Exception):
    """The peers' programs or their environments are missing."""


@dataclasses.dataclass(frozen=True)
class Peers:
    folder: Path  # has the scripts `install` and `run`
    home: Path  # has the environments that `install` made

    @classmethod
    def find(cls, folder: Path) -> "Peers":
        """Returns the peers of `folder`, whose environments are in `$PEERS_HOME`."""
        if not (folder / "run").is_file():
            raise NotInstalledError(
                f"{folder} has no script `run`. Name their folder with --peers."
            )
        advice = f"Set PEERS_HOME to a folder with room for 6 GB, and run {folder / 'install'}."
        if not (home := os.environ.get("PEERS_HOME")):
            raise NotInstalledError(f"PEERS_HOME is not set. {advice}")
        peers = cls(folder.resolve(), Path(home).resolve())
        for python in map(peers._python, PEERS):
            if not python.exists():
                raise NotInstalledError(f"{python} does not exist. {advice}")
        return peers

    def writing(self, peer: str, job: str, source: Path, output: Path) -> list[object]:
        """Returns the command with which a peer does a job."""
        # `run` makes the network itself, unless PEERS_ISOLATED says that this has been done.
        environment = ("env", "-u", "PEERS_ISOLATED", f"PEERS_HOME={self.home}")
        return [*environment, self.folder / "run", peer, job, source, output]

    def python(self, peer: str) -> list[object]:
        """Returns the command for a peer's Python, with the network and settings of `run`."""
        cache = self.home / "cache"
        settings = {
            "PYTHONPYCACHEPREFIX": cache / "pyc",
            "XDG_CACHE_HOME": cache,
            "HF_HOME": cache / "hf",
            "HF_HUB_OFFLINE": 1,
            "HF_DATASETS_OFFLINE": 1,
            "HF_DATASETS_DISABLE_PROGRESS_BARS": 1,
            "LITDATA_DISABLE_VERSION_CHECK": 1,
            "NO_GCE_CHECK": "true",
            "AWS_EC2_METADATA_DISABLED": "true",
            "OMP_NUM_THREADS": 1,
            "OPENBLAS_NUM_THREADS": 1,
            "MKL_NUM_THREADS": 1,
        }
        assignments = [f"{name}={value}" for name, value in settings.items()]
        environment = ("env", "-u", "PYTHONDONTWRITEBYTECODE", *assignments)
        return [*_ONLY_LOOPBACK, *environment, self._python(peer)]

    def _python(self, peer: str) -> Path:
        return self.home / _ENVIRONMENTS[peer] / "bin" / "python"
