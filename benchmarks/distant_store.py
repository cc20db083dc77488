"""Serves a folder as the S3 bucket `input` on loopback, and delays every answer.

    python -m benchmarks.distant_store FOLDER SECONDS

It prints its address, and serves until it is ended. It stands for a store behind a slow link. An
emulator behind a proxy would take more CPU for a request than a job takes for a clip, and would
take it from the job's own cores.
"""

import asyncio
import datetime
import email.utils
import socket
import sys
from pathlib import Path
from xml.sax.saxutils import escape

from aiohttp import web


def _application(folder: Path, delay: float) -> web.Application:
    paths = filter(Path.is_file, sorted(folder.rglob("*")))
    files = {path.relative_to(folder).as_posix(): path for path in paths}

    async def listing(request: web.Request) -> web.Response:
        await asyncio.sleep(delay)
        prefix = request.query.get("prefix", "")
        listed = "".join(_listed(key, files[key]) for key in files if key.startswith(prefix))
        return web.Response(text=f"<ListBucketResult>{listed}</ListBucketResult>")

    async def download(request: web.Request) -> web.Response:
        await asyncio.sleep(delay)
        path = files.get(request.match_info["key"])
        if path is None:
            return web.Response(status=404)
        modified = email.utils.formatdate(int(path.stat().st_mtime), usegmt=True)
        return web.Response(
            body=path.read_bytes()[request.http_range],
            status=206 if "Range" in request.headers else 200,
            headers={"Last-Modified": modified},
        )

    application = web.Application()
    application.add_routes([web.get("/input", listing), web.get("/input/{key:.+}", download)])
    return application


def _listed(key: str, path: Path) -> str:
    status = path.stat()
    modified = datetime.datetime.fromtimestamp(int(status.st_mtime), datetime.UTC).isoformat()
    return (
        f"<Contents><Key>{escape(key)}</Key><Size>{status.st_size}</Size>"
        f"<LastModified>{modified}</LastModified></Contents>"
    )


if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", 0), backlog=256)
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    web.run_app(_application(Path(sys.argv[1]), float(sys.argv[2])), sock=listener, print=None)
