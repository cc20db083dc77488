"""Publishing from a worker, for a template, whose launcher has exited."""

from beam_jobs.output.publishing import Publisher
from transforms.write.written import Outcome


def publish_detached(publisher: Publisher, outcome: Outcome) -> None:
    """A runner may repeat this at any time, also when the output has become another run's.

    Even the clearing up after a commit needs the lease: it would undo that run's commit.
    """
    lease = publisher.lease
    assert lease
    if not lease.exists():
        manifest = publisher.folder.previous(force=True)
        if manifest and manifest.json.get("run_id") == publisher.staging.attempt:
            return
    lease.check()
    publisher.publish(outcome)
    lease.release()
