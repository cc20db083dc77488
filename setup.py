"""Packaging. `requirements.txt` pins a set of versions that is known to work together.

A library has an upper bound if shardmill uses its internals, or if its releases tend to change the
calls that shardmill makes. Such a bound admits the newest release that has been tested and nothing
later. docs/development.md says how to raise one.
"""

import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
VERSION = re.findall(r'__version__ = "(.+)"', (HERE / "shardmill" / "__init__.py").read_text())[0]

setup(
    name="shardmill",
    version=VERSION,
    description="Raw data sets to sharded TFRecords with Apache Beam and tf.Transform",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.11,<3.14",  # TensorFlow 2.21 has no wheel for a later Python
    packages=find_packages(include=["beam_jobs*", "transforms*", "schemas*", "shardmill*"]),
    package_data={"": ["py.typed"], "beam_jobs.presets": ["*.toml"]},
    install_requires=[
        "apache-beam[gcp]>=2.78,<2.80",  # must agree with TESTED_BEAM in beam_jobs/runners/local.py
        "tensorflow~=2.21.0",
        "tensorflow-transform~=1.21.0",
        "tfx-bsl~=1.21.0",
        "ml-dtypes<0.6",  # later releases add a second to every start
        "numpy>=2.0.1",  # in 2.0.0, np.isin overflows on large 64-bit hashes
        "numba>=0.61,<0.69",
        "pyarrow>=19",
        "h5py>=3.11",
        "openpyxl>=3.1",
        "protobuf>=6",
        "isal>=1.7",
        "deflate>=0.9",
        "google-crc32c>=1.6",
        "fsspec>=2024.2",
        "gcsfs>=2026.12,<2027",
        "beautifulsoup4>=4.12",
        "cattrs>=24",
        "charset-normalizer>=3.3",
        "pillow>=10",
        "xxhash>=3",
        "rich>=13",
        "pyyaml>=6",
        "av>=16.1,<20",
        "soundfile>=0.13,<0.15",
        "soxr>=0.5",
    ],
    extras_require={
        "geotiff": [
            "rasterio>=1.4,<1.6",
            "pyogrio>=0.10,<0.14",
            "shapely>=2.1,<3",
            "pystac>=1.16,<2",
        ],
        "arrayrecord": ["array-record>=0.10"],
        "dask": ["dask[distributed]>=2024.4,<2026.12"],
        "gcs": [],  # gs:// needs no extra; the name stays valid
        "s3": ["s3fs>=2026.9,<2026.10"],
        "dev": [
            "gcp-storage-emulator",
            "import-linter",
            "mkdocs<2",
            "mkdocs-material",
            "moto[s3,server]",
            "mypy",
            "psutil",
            "py-spy",
            "pytest",
            "pytest-xdist",
            "ruff",
            "uv",
        ],
    },
    entry_points={"console_scripts": ["shardmill = beam_jobs.cli:console"]},
)
