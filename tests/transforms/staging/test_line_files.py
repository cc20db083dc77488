import json

import pytest

from transforms.staging.values import LineFile, inflated_blocks


@pytest.mark.parametrize("count", [1, 20_000])
def test_every_line_comes_back(tmp_path, count):
    lines = [["member", number] for number in range(count)]
    file = LineFile(str(tmp_path / "lines"))
    for line in lines:
        file.add(line)
    assert file.close() and file.close()
    text = b"".join(inflated_blocks(str(tmp_path / "lines")))
    assert list(map(json.loads, text.splitlines())) == lines
