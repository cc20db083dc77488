import gc
import os
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
OFFLINE = ROOT / "tests" / "offline"

# Each of these folders has a make target of its own, and runs only when it is named.
collect_ignore = ["docs", "hosts", "install", "interop", "loaders"]

# No cloud client may look for credentials, so none probes a metadata address.
os.environ.update(
    NO_GCE_CHECK="true",
    GOOGLE_AUTH_DISABLE_GCE_CHECK="true",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
    TF_CPP_MIN_LOG_LEVEL="3",
    PYTHONPATH=str(OFFLINE),
)
runpy.run_path(str(OFFLINE / "sitecustomize.py"))

# By default, Python would search the million objects of TensorFlow and Beam for garbage many times.
gc.set_threshold(20_000)


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="skip the slow tests, for `make check`")
    parser.addoption("--kills", type=int, default=4, help="real runs that the fault test kills")
    parser.addoption("--steps", type=int, default=80, help="of the model test")
    parser.addoption(
        "--requests",
        choices=["seeded", "commit", "all"],
        default="seeded",
        help="which of a run's requests to a store fail in turn; commit is from the journal on",
    )
    parser.addoption("--flink", action="store_true", help="run the tests that need Flink")
    parser.addoption("--prism", help="the program, for the tests that need it")
    parser.addoption("--weed", help="the program of SeaweedFS, for the tests of several hosts")
    parser.addoption("--full-python", help="that of the full install, for the loaders' tests")


def pytest_configure(config):
    if config.getoption("quick"):
        config.pluginmanager.import_plugin("tests.quick")


def pytest_make_parametrize_id(val, argname):
    # Serialized records differ from process to process, and whole files make poor names.
    return argname if isinstance(val, bytes) or (isinstance(val, str) and len(val) > 80) else None


def pytest_generate_tests(metafunc):
    if "kill" in metafunc.fixturenames:
        metafunc.parametrize("kill", range(metafunc.config.getoption("kills")))
    if "sequence" in metafunc.fixturenames:
        metafunc.parametrize("sequence", range(metafunc.config.getoption("steps") // 40))


@pytest.fixture(scope="session")
def real_data():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        reason = "the real sample files are not in ../shared/data"
        pytest.fail(reason) if os.environ.get("CI") == "true" else pytest.skip(reason)
    return folder
