from tests.inputs import write_videos
from tests.outputs import python, shard_hashes

TWO_THREADS = """
import logging, os, sys, warnings
from concurrent.futures import ThreadPoolExecutor
import beam_jobs.launch.run  # importing a library may add filters of warnings

def run(name):
    return beam_jobs.Yt8m(input="in", output=name, normalize="minmax").run(quiet=True).status

def state():
    root = logging.root
    return root.manager.disable, root.level, root.handlers[:], warnings.filters[:], os.getcwd()

before = state()
with ThreadPoolExecutor(2) as pool:
    print(*pool.map(run, "ab"), state() == before)
"""


def test_two_jobs_in_two_threads_succeed_and_leave_the_process_as_it_was(tmp_path):
    write_videos(tmp_path / "in" / "train0.tfrecord", 5)
    assert python(TWO_THREADS, cwd=tmp_path) == "written written True\n"
    assert shard_hashes(tmp_path / "a") == shard_hashes(tmp_path / "b")
