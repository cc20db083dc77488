"""What we and Beam's Flink client send to a stand-in for Flink's REST API. No job runs."""

import email
import http.server
import io
import json
import signal
import subprocess
import sys
import threading
import zipfile

import pytest
from apache_beam.options.pipeline_options import PortableOptions, SetupOptions

from beam_jobs import UsageError, Yt8m
from beam_jobs.runners import beam_options, flink, shipping
from tests import inputs
from tests.conftest import ROOT

LAUNCHER = (
    "from benchmarks.loopback import keep_grpc_on_loopback; keep_grpc_on_loopback(); "
    "from beam_jobs.cli import console; console()"
)


class Flink(http.server.BaseHTTPRequestHandler):
    def answer(self, content, status=200):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path == "/v1/jars/upload":
            head = f"Content-Type: {self.headers['Content-Type']}\r\n\r\n".encode()
            [part] = email.message_from_bytes(head + body).get_payload()
            jar = zipfile.ZipFile(io.BytesIO(part.get_payload(decode=True)))
            sent = json.loads(jar.read("BEAM-PIPELINE/pipeline/pipeline-options.json"))
            self.server.options = {key.split(":")[2]: value for key, value in sent.items()}
            self.answer({"filename": "beam.jar"})
        elif self.path == "/v1/jars/beam.jar/run":
            self.answer({"jobid": "ours"})
        else:
            self.answer({}, 404)

    def do_GET(self):
        if self.path == "/v1/jobs/overview":
            names = {"other": "nightly", "ours": self.server.options["job_name"]}
            self.answer(
                {"jobs": [{"jid": i, "name": n, "state": "RUNNING"} for i, n in names.items()]}
            )
        else:
            self.answer({"status": {"id": "IN_PROGRESS"}})
            self.server.polled.set()

    def do_PATCH(self):
        self.server.patched.append(self.path)
        self.answer({}, 202)


@pytest.fixture
def master():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Flink) as server:
        server.polled, server.patched = threading.Event(), []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_the_defaults_reach_flink_and_ctrl_c_cancels_only_our_job(master, tmp_path):
    zipfile.ZipFile(tmp_path / "server.jar", "w").close()
    arguments = [
        *("yt8m", "--input", inputs.write_videos(tmp_path / "train0.tfrecord", 2)),
        *("--output", tmp_path / "out", "--runner=FlinkRunner", "--job_name=nightly"),
        *(f"--flink_master=127.0.0.1:{master.server_port}", "--flink_submit_uber_jar"),
        f"--flink_job_server_jar={tmp_path / 'server.jar'}",
        *("--environment_type=PROCESS", '--environment_config={"command": "unused"}'),
    ]
    launcher = subprocess.Popen(
        [sys.executable, "-c", LAUNCHER, *arguments], cwd=ROOT, stderr=subprocess.PIPE, text=True
    )
    try:
        while not master.polled.wait(0.1):
            assert launcher.poll() is None, launcher.stderr.read()
        launcher.send_signal(signal.SIGINT)
        errors = launcher.communicate(timeout=300)[1]
    finally:
        launcher.kill()
    assert launcher.returncode == 130 and "Traceback" not in errors, errors
    assert master.patched == ["/v1/jobs/ours?mode=cancel"]
    assert list(tmp_path.glob("out/.shardmill-staging/*/stop"))
    assert master.options["number_of_execution_retries"] == "3"
    assert master.options["sdk_worker_parallelism"] == "0"
    assert "without --parallelism" in errors and "could not be cancelled" not in errors


def parsed(*flags, **options):
    job = Yt8m(input="gs://bucket/in", output="gs://bucket/out", **options)
    return beam_options.parse(["--runner=FlinkRunner", "--flink_master=127.0.0.1:1", *flags], job)


def test_the_users_settings_win():
    options = parsed("--sdk_worker_parallelism=1", runner_option=["number_of_execution_retries=0"])
    sent = options.get_all_options(retain_unknown_options=True)
    assert (sent["sdk_worker_parallelism"], sent["number_of_execution_retries"]) == ("1", "0")


def test_artifacts_that_cannot_arrive_are_refused_and_those_that_may_get_a_notice(monkeypatch):
    def notices(*flags):
        return " ".join(flink.review(parsed("--parallelism=2", *flags)))

    monkeypatch.delenv("TMPDIR", raising=False)
    assert "--artifacts_dir" in notices()
    monkeypatch.setattr(flink, "_is_this_machine", lambda url: False)
    with pytest.raises(UsageError, match="--flink_submit_uber_jar, or --artifacts_dir"):
        notices()
    assert "--artifacts_dir" in notices("--environment_type=EXTERNAL")
    for remedy in (
        "--flink_submit_uber_jar",
        "--artifacts_dir=/mnt/shared",
        "--environment_type=LOOPBACK",
        "--job_endpoint=localhost:1",
        "--flink_master=[local]",
    ):
        assert not notices(remedy)
    monkeypatch.setenv("TMPDIR", "/mnt/shared")
    assert "--artifacts_dir" in notices()


@pytest.mark.parametrize(
    ("flags", "image", "gets_wheel"),
    [
        ([], None, True),
        (["--environment_config=own:1"], "own:1", False),
        (["--environment_option=docker_container_image=own:1"], None, False),
        (["--sdk_container_image=own:1"], "own:1", False),
        (["--environment_config=a/beam_python3.11_sdk:2"], "a/beam_python3.11_sdk:2", True),
        (["--environment_type=EXTERNAL", "--environment_config=localhost:1"], "localhost:1", True),
    ],
)
def test_an_image_of_ones_own_gets_no_wheel(flags, image, gets_wheel):
    options, notices = parsed(*flags), []
    with shipping.shipped(options, notices.append):
        assert bool(options.view_as(SetupOptions).extra_packages) == gets_wheel != bool(notices)
        assert options.view_as(PortableOptions).environment_config == image
