"""Sends the running copy of shardmill to a cluster's workers, as a wheel."""

import base64
import contextlib
import hashlib
import os
import re
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

from apache_beam.options.pipeline_options import (
    PipelineOptions,
    PortableOptions,
    SetupOptions,
    WorkerOptions,
)

import shardmill
from beam_jobs import own_packages
from beam_jobs.runners import beam_options
from beam_jobs.runners.versions import library_versions

_BEAMS_OWN_IMAGE = re.compile(r"(^|/)beam_python[\d.]+_sdk([:@]|$)")


@contextlib.contextmanager
def shipped(options: PipelineOptions, notice: Callable[[str], None]) -> Iterator[None]:
    """Adds a wheel of shardmill to the packages in `options`. The wheel exists during the block.

    No wheel is added if the workers run inside this process, or in a container image of the user's.
    In the second case, `notice` is told that the image must have shardmill.
    """
    with contextlib.ExitStack() as stack:
        image = _settle_image(options)
        if image and not _BEAMS_OWN_IMAGE.search(image):
            notice(f"the workers get no wheel: {image} must have shardmill {shardmill.__version__}")
        elif beam_options.environment(options) != "LOOPBACK":
            wheel = build_wheel(stack.enter_context(tempfile.TemporaryDirectory()))
            setup = options.view_as(SetupOptions)
            setup.extra_packages = [*(setup.extra_packages or []), wheel]
        yield


def _settle_image(options: PipelineOptions) -> str | None:
    """Returns the workers' container image, or None if the user has named none.

    Only Dataflow reads `--sdk_container_image`. For other runners, this copies the image into
    `--environment_config` unless the options already name an image for them.
    """
    image: str | None = options.view_as(WorkerOptions).sdk_container_image
    on_dataflow = beam_options.runner_name(options) == "dataflow"
    if on_dataflow or beam_options.environment(options) != "DOCKER":
        return image
    portable = options.view_as(PortableOptions)
    given: str | None = (
        portable.lookup_environment_option("docker_container_image") or portable.environment_config
    )
    if image and not given:
        portable.environment_config = image
    return given or image


def build_wheel(folder: str) -> str:
    """Writes a wheel of the running shardmill into `folder`, and returns the wheel's path.

    The wheel pins the libraries at the versions that are installed here. Building it needs no
    `setup.py`, so a checkout and an installed copy give the same wheel.
    """
    root = Path(own_packages.ROOT)
    files = {
        path.relative_to(root).as_posix(): path.read_bytes()
        for package in own_packages.PACKAGES
        for path in sorted((root / package).rglob("*.py"))
    }
    stem = f"shardmill-{shardmill.__version__}"
    metadata = ["Metadata-Version: 2.1", "Name: shardmill", f"Version: {shardmill.__version__}"]
    for name, version in library_versions().items():
        if name != "shardmill":
            metadata.append(f"Requires-Dist: {name}=={version}")
    files[f"{stem}.dist-info/METADATA"] = "\n".join([*metadata, ""]).encode()
    files[f"{stem}.dist-info/WHEEL"] = (
        b"Wheel-Version: 1.0\nGenerator: shardmill\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    )
    record = [f"{name},sha256={_hash(data)},{len(data)}" for name, data in files.items()]
    record.append(f"{stem}.dist-info/RECORD,,")
    files[f"{stem}.dist-info/RECORD"] = "\n".join([*record, ""]).encode()
    path = os.path.join(folder, f"{stem}-py3-none-any.whl")
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as wheel:
        for name, data in files.items():
            wheel.writestr(name, data)
    return path


def _hash(data: bytes) -> str:
    """Returns the SHA-256 of the data in the form that a wheel's RECORD file uses."""
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
