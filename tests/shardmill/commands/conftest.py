import json

import pytest

from beam_jobs.cli import main
from tests.shardmill.commands.data_sets import write_nights


@pytest.fixture
def run(capsys):
    def call(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        printed = capsys.readouterr()
        return json.loads(printed.out) if "--json" in arguments else printed.out + printed.err

    return call


@pytest.fixture
def nights(tmp_path):
    """Three healthy runs, and one of zeros with a single label."""
    return write_nights(tmp_path / "nights", ["train", "eval"], nights=4, dead=4)
