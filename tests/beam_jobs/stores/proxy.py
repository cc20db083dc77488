"""A proxy on loopback in front of an emulator. It lists requests, and fails those it is told."""

import contextlib
import dataclasses
import http.client
import json
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, unquote, urlsplit

_OWN_HEADERS = ("connection", "transfer-encoding", "content-length", "expect")


@dataclasses.dataclass
class Request:
    method: str
    target: str
    headers: dict
    body: bytes
    status: int = 0  # of the emulator's answer
    received: int = 0

    @property
    def query(self):
        return dict(parse_qsl(urlsplit(self.target).query, keep_blank_values=True))

    @property
    def kind(self):
        path, query = urlsplit(self.target).path, self.query
        if self.method == "GET" and ("list-type" in query or path.endswith("/o")):
            return "list"
        if self.method == "HEAD" or (self.method == "GET" and path.startswith("/storage/")):
            return "head"
        if "delete" in query or path.startswith("/batch/"):
            return "delete batch"
        if "x-amz-copy-source" in self.headers or "/rewriteTo/" in path:
            return "copy"
        return {"GET": "get", "DELETE": "delete"}.get(self.method, "put")

    @property
    def name(self):
        """Of the object or the folder that it is about; of a batch, the first."""
        if self.kind == "delete batch":
            return unquote(re.search(r"(?:<Key>|/o/)([^< ]+)", self.body.decode())[1])
        if self.query.get("uploadType") == "multipart":
            return json.loads(re.search(rb'\{"name".*', self.body)[0])["name"]
        path = unquote(urlsplit(self.target).path)
        return (
            self.query.get("prefix")
            or self.query.get("name")
            or path.rpartition("bucket/")[2].removeprefix("o/")
        )


@dataclasses.dataclass
class Answer:
    status: int
    body: bytes = b""
    headers: dict = dataclasses.field(default_factory=dict)
    is_lost: bool = False  # the connection breaks: in the middle of a download, else before a word


def refusal(request, status=503, code="ServiceUnavailable"):
    if "/storage/v1" in request.target:
        return Answer(status, json.dumps({"error": {"code": status, "message": code}}).encode())
    return Answer(status, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode())


class Proxy(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, emulator):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self._port = urlsplit(emulator).port
        self.requests = []
        self.rule = self.forward

    @contextlib.contextmanager
    def serving(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        with self:
            try:
                yield self
            finally:
                self.shutdown()

    @contextlib.contextmanager
    def watching(self, rule=None):
        """Yields the list of the block's requests. `rule` gives each its answer, or None."""
        self.requests = []
        if rule:
            self.rule = lambda request: rule(request) or self.forward(request)
        try:
            yield self.requests
        finally:
            self.requests, self.rule = [], self.forward

    def forward(self, request):
        if self._generation_differs(request):
            answer = refusal(request, 412, "conditionNotMet")
        else:
            answer = self._ask(request.method, request.target, request.body, request.headers)
        request.status, request.received = answer.status, len(answer.body)
        return answer

    def _generation_differs(self, request):
        """The emulator of GCS ignores preconditions, so the proxy applies this one."""
        expected = request.query.get("ifGenerationMatch")
        if expected is None:
            return False
        found = self._ask("GET", f"/storage/v1/b/bucket/o/{quote(request.name, safe='')}", b"", {})
        return expected != (json.loads(found.body)["generation"] if found.status == 200 else "0")

    def _ask(self, method, target, body, headers):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._port)) as emulator:
            passed = {key: value for key, value in headers.items() if key not in _OWN_HEADERS}
            emulator.request(method, target, body, passed)
            answer = emulator.getresponse()
            return Answer(
                answer.status, answer.read(), {k.lower(): v for k, v in answer.getheaders()}
            )


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {key.lower(): value for key, value in self.headers.items()}
        request = Request(self.command, self.path, headers, body)
        self.server.requests.append(request)
        answer = self.server.rule(request)
        is_head = self.command == "HEAD"
        if not answer.is_lost or (request.kind == "get" and answer.body):
            self.send_response_only(answer.status)
            for key, value in answer.headers.items():
                if key not in _OWN_HEADERS:
                    self.send_header(key, value)
            size = answer.headers.get("content-length", 0) if is_head else len(answer.body)
            self.send_header("Content-Length", size)
            self.end_headers()
            if not is_head:
                self.wfile.write(
                    answer.body[: len(answer.body) // 2] if answer.is_lost else answer.body
                )
        if answer.is_lost:
            self.close_connection = True
            self.connection.shutdown(socket.SHUT_RDWR)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = answer

    def log_message(self, *arguments):
        pass
