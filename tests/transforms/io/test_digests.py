import random

import pytest
import xxhash

from tests.inputs import write_files
from transforms.io import digests, listing, watching

DATA = random.Random(0).randbytes(100_000)


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "BLOCK_BYTES", 30_000)
    return listing.single_file(str(write_files(tmp_path, {"a": DATA}) / "a"), "")


def expected():
    blocks = (xxhash.xxh3_128_hexdigest(DATA[at : at + 30_000]) for at in range(0, 100_000, 30_000))
    return xxhash.xxh3_128_hexdigest("".join(blocks).encode())


@pytest.mark.parametrize("seed", range(20))
def test_the_digest_is_the_same_however_the_file_is_read_and_divided(source, seed):
    luck, blocks = random.Random(seed), []
    cuts = sorted(luck.sample(range(1, len(DATA)), luck.randrange(6)))
    for source.span in zip([0, *cuts], [*cuts, len(DATA)]):
        part = watching.watched(source)
        with part.open() as file:
            for _ in range(luck.randrange(5)):
                at, size = file.seek(luck.randrange(len(DATA))), luck.randrange(50_000)
                assert file.read(size) == DATA[at : at + size]
        blocks += watching.block_digests(part)
    assert digests.joined(blocks) == digests.of_bytes(DATA) == expected()


def test_a_file_that_is_read_through_is_not_read_again(source, monkeypatch):
    monkeypatch.setattr(digests.storage, "read_range", None)
    part = watching.watched(source)
    with part.open() as file:
        while file.read(777):
            pass
    assert digests.joined(watching.block_digests(part)) == expected()
