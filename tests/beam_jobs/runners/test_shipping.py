import re
import runpy
import zipfile

import setuptools

from beam_jobs.runners import shipping
from tests.conftest import ROOT
from tests.outputs import python


def test_the_wheel_pins_every_library_that_a_worker_may_need(tmp_path, monkeypatch):
    declared = {}
    monkeypatch.setattr(setuptools, "setup", declared.update)
    runpy.run_path(str(ROOT / "setup.py"))
    extras = declared["extras_require"]
    needed = [*declared["install_requires"], *extras["s3"], *extras["geotiff"]]
    with zipfile.ZipFile(shipping.build_wheel(str(tmp_path))) as wheel:
        [metadata] = (wheel.read(name) for name in wheel.namelist() if name.endswith("METADATA"))
    pinned = set(re.findall(r"Requires-Dist: (.+)==", metadata.decode()))
    assert {re.match(r"[\w-]+", line)[0] for line in needed} | {"aiobotocore", "botocore"} <= pinned


def test_beams_s3_flags_need_no_boto3_which_the_wheel_leaves_out():
    code = (
        "import sys; sys.modules['boto3'] = None\n"
        "from shardmill import storage\n"
        "from transforms.io import s3_options\n"
        "with s3_options.configured({'s3_region_name': 'eu-west-1'}):\n"
        "    filesystem = storage.store_of('s3://bucket/a').filesystem\n"
        "print(filesystem.client_kwargs['region_name'])"
    )
    assert python(code) == "eu-west-1\n"
