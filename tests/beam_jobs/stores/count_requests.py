"""Prints the requests of a `yt8m` job and of `verify` on moto: `python -m ... [FILES] [VIDEOS]`."""

import collections
import os
import re
import sys
import tempfile
from pathlib import Path

import tests.conftest  # noqa: F401  (no credentials are looked for, and only loopback is reached)
from beam_jobs.cli import synthetic
from shardmill import storage
from tests.beam_jobs.runners.servers import free_port, server
from tests.beam_jobs.stores.proxy import Proxy
from tests.outputs import command


def report(title, requests):
    counts, sizes = collections.Counter(), collections.Counter()
    for request in requests:
        area = re.sub(r"[0-9a-f]{12}/", "", request.name.replace("out/.shardmill-", ""))
        key = request.kind, re.match(r"(staging/)?[a-z]*", area)[0]
        counts[key] += 1
        sizes[key] += request.received + len(request.body)
    print(f"{title}: {dict(collections.Counter(request.kind for request in requests))}")
    for key, count in sorted(counts.items()):
        print(f"  {key[0]:13}{key[1]:24}{count:6}{sizes[key] / 1e6:10.1f} MB")


def main(files=8, videos=500):
    with tempfile.TemporaryDirectory() as scratch:
        folder, port = Path(scratch), free_port()
        moto = [sys.executable, "-m", "moto.server", "--host=127.0.0.1", f"--port={port}"]
        os.environ["AWS_ENDPOINT_URL"] = emulator = f"http://127.0.0.1:{port}"
        with server(moto, port, folder / "log"), Proxy(emulator).serving() as proxy:
            storage.store_of("s3://bucket").filesystem.mkdir("bucket")
            synthetic.write_videos(folder / "in", files, videos)
            for path in (folder / "in").iterdir():
                storage.write(f"s3://bucket/in/{path.name}", path.read_bytes())
            print(f"input: {sum(found.size for found in storage.walk('s3://bucket/in')):,} bytes")
            os.environ["AWS_ENDPOINT_URL"] = proxy.url
            job = ["yt8m", "--input", "s3://bucket/in", "--output", "s3://bucket/out"]
            for arguments in (job, ["verify", "s3://bucket/out"]):
                with proxy.watching() as requests:
                    print(command(*arguments).stdout)
                report(arguments[0], requests)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
