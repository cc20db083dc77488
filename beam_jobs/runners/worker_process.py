"""A local worker process: it runs the bundles that Beam's direct runner hands it over a pipe."""

import gc
import os
import pickle
import signal
import tempfile
import threading
import traceback
from multiprocessing.connection import Connection
from typing import NoReturn

from beam_jobs.runners import beam_internals, process_settings
from shardmill import storage
from transforms.io import s3_options


def serve(pipe: int, lifeline: int) -> NoReturn:
    """Serves until the launcher is gone, which closes the `lifeline`, however it ended."""
    try:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the launcher's to handle
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        threading.Thread(target=_end_with_launcher, args=[lifeline], daemon=True).start()
        beam_internals.after_fork()
        process_settings.own_the_process()
        gc.freeze()  # looking for garbage among what a fork inherits would copy all its pages
        launcher = Connection(pipe)
        options, tempfile.tempdir = launcher.recv()
        with s3_options.configured(options):
            _serve(launcher)
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _end_with_launcher(lifeline: int) -> None:
    os.read(lifeline, 1)
    os._exit(1)


def _serve(launcher: Connection) -> None:
    harness = beam_internals.Harness()
    while True:
        bundle = launcher.recv()
        try:
            result = harness.run(bundle)
        except Exception as error:
            launcher.send(portable(error))
        else:
            launcher.send(result)


def portable(error: BaseException) -> BaseException:
    trace = "In a worker process:\n" + "".join(traceback.format_exception(error))
    try:
        error = pickle.loads(pickle.dumps(storage.io_error_behind(error) or error))
    except Exception:
        error = RuntimeError(str(error))
    error.add_note(trace)
    return error
