"""An interrupt ends a command, whatever the code that it lands in does with it."""

import signal
import subprocess
import sys

import pytest

PROGRAM = """
import signal, time
from shardmill.commands.process import run_and_exit

def interrupt():
    signal.raise_signal({number})

class Finalized:
    def __del__(self):
        interrupt()

def swallowed():
    try:
        interrupt()
    except BaseException:
        pass

def replaced():
    swallowed()
    raise AttributeError("a library's own error")

def command():
    try:
        {statement}
        time.sleep(30)
        print("published")
        return 0
    finally:
        time.sleep(0.2)
        print("cleaned up")

run_and_exit(command)
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("statement", ["interrupt()", "Finalized()", "swallowed()", "replaced()"])
def test_an_interrupt_is_never_lost_and_lets_the_clean_up_finish(number, statement):
    program = PROGRAM.format(number=int(number), statement=statement)
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (128 + number, "cleaned up\n")
    assert done.stderr == (
        "shardmill: interrupted. Nothing was committed. The same command continues the work.\n"
    )


def test_other_errors_are_still_shown():
    program = PROGRAM.format(number=0, statement="Finalized.__del__ = len; Finalized(); 1 / 0")
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 1
    assert "Exception ignored" in done.stderr and "ZeroDivisionError" in done.stderr
