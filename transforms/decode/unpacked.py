"""A part of a compressed archive, left in staging for whichever worker decodes it."""

import dataclasses
import pickle

from transforms.io import storage
from transforms.io.units import Unit
from transforms.staging import checksums
from transforms.staging.folder import Staging


@dataclasses.dataclass(frozen=True)
class Unpacked:
    """It crosses the shuffle in the members' place, so no runner holds or carries their content."""

    id: str
    order: str
    weight: int
    path: str
    checksum: int

    @classmethod
    def of(cls, part: Unit, staging: Staging) -> "Unpacked":
        data, path = pickle.dumps(part, protocol=5), staging.locate(staging.new_name("unpacked"))
        storage.write(path, data)
        return cls(part.id, part.order, part.weight, path, checksums.checksum(data))

    def read(self) -> Unit:
        data = storage.read(self.path)
        checksums.check(data, self.checksum, self.path)
        part: Unit = pickle.loads(data)
        return part
