"""Beam's reference job service, on loopback. Its argument is the port."""

import sys
import threading

from apache_beam.runners.portability.local_job_service import LocalJobServicer

from benchmarks.loopback import keep_grpc_on_loopback

keep_grpc_on_loopback()
service = LocalJobServicer()
service.start_grpc_server(int(sys.argv[1]))
threading.Event().wait()
