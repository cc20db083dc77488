"""Random sequences of what people do to their input and their data set, against a plain model.

`make test-faults` runs 1,000 steps.
"""

import collections
import contextlib
import dataclasses
import gzip
import itertools
import os
import random
import shutil

import shardmill
from beam_jobs import JobError
from beam_jobs.cli import main
from tests.beam_jobs.output import disk_changes
from tests.inputs import write_tar
from tests.words import NamedWords, group_of, words

# A command makes about this many changes, so a kill may come before or after its commit.
MAX_CHANGES = {"job": 50, "remove": 24, "compact": 24, "restore": 12}


class Killed(BaseException):
    pass


@contextlib.contextmanager
def dying_at(count):
    """From this change to the output on, none takes effect, as if the process were gone.

    Yields a list, which is empty as long as the process lives. With None, it never dies.
    """
    changes, refused = itertools.count(), []

    def die_or_change(do_it, step, paths):
        if count is not None and next(changes) >= count:
            refused.append(step)
            raise Killed
        do_it()

    try:
        with disk_changes.intercepted(die_or_change):
            yield refused
    except (Killed, RuntimeError) as error:
        if "Killed" not in repr(error):  # Beam wraps what a step raises
            raise


class Input:
    """Every version of a file is one word that no other has."""

    def __init__(self, folder):
        self.folder, self.source, self.numbers = folder, folder / "in", itertools.count(1)
        self.add(("day1", "cat"), "1.txt")
        self.add(("day1", "dog"), "2.txt")

    def pick(self, index):
        files = sorted(p for p in self.source.rglob("*.txt") if not p.is_symlink())
        return files[index % len(files)]

    def free_path(self, place, name):
        path = self.source.joinpath(*place, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        return None if os.path.lexists(path) else path

    def write(self, path):
        number = next(self.numbers)
        path.write_text(f"w{number:05d}")  # all of one size
        os.utime(path, (number + 0.5, number + 0.5))

    def add(self, place, name):
        if path := self.free_path(place, name):
            self.write(path)

    def transfer(self, index, place, how):
        if target := self.free_path(place, self.pick(index).name):
            how(self.pick(index), target)
            for link in self.source.rglob("link*"):
                if not link.exists():
                    link.unlink()

    def touch(self, index):
        os.utime(self.pick(index), (next(self.numbers),) * 2)

    def link(self, index):
        self.pick(index).with_name(f"link{next(self.numbers)}.txt").symlink_to(
            self.pick(index).name
        )

    def delivery(self, how, index):
        """What to pass as the input, and the word at each place in it."""
        top = self.pick(index).parent if how == "below" else self.source
        found = {str(p): p.read_text() for p in top.rglob("*.txt") if not p.is_symlink()}
        if how == "packed":
            members = {os.path.relpath(path, top): word for path, word in found.items()}
            archive = write_tar(self.folder / "all.tar", members, "w")
            os.utime(archive, (next(self.numbers),) * 2)
            return archive, {f"{archive}: {name}": word for name, word in members.items()}
        spelled = {"glob": f"{top}/**/*.txt", "files": sorted(top.rglob("*.txt"))}
        return spelled.get(how, top), found


@dataclasses.dataclass(frozen=True)
class Version:
    """What a data set holds after a commit.

    Attributes:
        records: The word of each record, and the number of the run that added the record.
        seen: The word that each place in the input held when a run last saw the place.
    """

    records: tuple = ()
    seen: dict = dataclasses.field(default_factory=dict)

    @property
    def words(self):
        return sorted(word for word, _ in self.records)

    def without(self, records):
        return Version(tuple(r for r in self.records if r not in records), self.seen)


class DataSet:
    """Gives commands to a real data set, and works out what each must do.

    Attributes:
        versions: Every version that there has been, by number. Version 0 is the empty folder.
        kept: The numbers of the versions that must still open.
        removed: The words and the groups that must stay out.
        removed_in: What `removed` was in each version, by number.
        purged: The words that no version and no shard on the disk may hold.
    """

    def __init__(self, out):
        self.out, self.versions, self.kept, self.keep = out, {0: Version()}, [], 1
        self.removed, self.removed_in, self.purged = set(), {}, set()

    @property
    def number(self):
        return max(self.versions)

    @property
    def current(self):
        return self.versions[self.number]

    def manifest(self):
        return shardmill.read_manifest(self.out)

    def has_committed(self):
        exists = (self.out / "manifest.json").exists()
        return exists and self.manifest()["dataset_version"] != self.number

    def commit(self, version):
        self.versions[self.number + 1] = version
        self.removed_in[self.number] = set(self.removed)
        self.kept = [n for n in (*self.kept, self.number) if n > self.number - self.keep]

    def run(self, source, found, flag, keep, moment=None):
        """Runs the job. `found` is the word at each place in `source`."""
        old = self.current if flag == "append" else Version()
        new = {
            place: word
            for place, word in found.items()
            if word not in old.words and not {word, group_of(word)} & self.removed
        }
        edited = [place for place, word in found.items() if old.seen.get(place, word) != word]
        options = {flag: True} | ({"keep_versions": keep} if keep else {})
        try:
            with dying_at(moment) as died:
                NamedWords(input=source, output=self.out, **options).run(quiet=True)
        except JobError as error:
            is_empty = not new and not old.records
            assert is_empty or any(place in str(error) for place in edited), error
            return
        if died and not self.has_committed():
            return
        # A place in an archive counts only once its member has gone in from there.
        assert not [p for p in new if old.seen.get(p) in old.words and "all.tar" not in p]
        if self.has_committed():
            self.keep, run = keep or self.keep, len(self.manifest().runs)
            records = (*old.records, *((word, run) for word in new.values()))
            version = Version(records, old.seen | found)
            if flag == "overwrite" and version.words == self.current.words:
                # The input may only have been touched, and the runs then stay as they are.
                records = records if run == 1 else self.current.records
                version = Version(records, self.current.seen | found)
            self.commit(version)
        assert self.current.words == sorted([*old.words, *new.values()])
        if died:  # It died behind its commit, and the same command ends the work.
            self.run(source, found, flag, keep)
        else:
            assert main(["verify", str(self.out)]) == 0

    def command(self, name, *arguments, moment=None):
        """Returns the exit status, or None if the command was killed."""
        with dying_at(moment) as died:
            status = main([name, str(self.out), *map(str, arguments)])
        if died:
            print("killed", "after" if self.has_committed() else "before", "the commit of", name)
            return None
        assert status or not self.has_committed() or main(["verify", str(self.out)]) == 0
        return status

    def remove(self, by, index, moment):
        word, run = self.current.records[index % len(self.current.records)]
        name = {"id": word, "group": group_of(word), "run": run}[by]
        gone = [(w, r) for w, r in self.current.records if name in (w, group_of(w), r)]
        status = self.command("remove", f"--{by}", name, moment=moment)
        if len(gone) == len(self.current.records):
            assert status != 0  # a data set is never empty
        elif status is not None or self.has_committed():
            assert not status
            self.removed |= {word for word, _ in gone} if by == "run" else {name}
            self.commit(self.current.without(gone))
            if by != "run":
                self.kept = [self.number]
                self.purged |= {word for word, _ in gone}
            if status is None:  # Nothing is left to remove, but the same command must clear up.
                self.command("remove", f"--{by}", name)
                assert main(["verify", str(self.out)]) == 0
            for shard in self.out.rglob("*.tfrecord.gz"):
                data = gzip.decompress(shard.read_bytes())
                assert not [word for word in self.purged if word.encode() in data], shard

    def compact(self, moment):
        before = len(self.manifest().shards)
        status = self.command("compact", moment=moment)
        assert not status
        if self.has_committed():
            assert before > 1
            self.commit(self.current)
        if status == 0 or before == 1:
            assert len(self.manifest().shards) == 1

    def restore(self, index, moment):
        number = max(self.number - 1 - index % 3, 1)
        status = self.command("restore", number, moment=moment)
        if self.has_committed():
            assert not status
            self.removed = self.removed - {*self.versions[number].words} | self.removed_in[number]
            self.commit(self.versions[number])
        elif status == 0:
            assert self.current is self.versions[number]
        elif status:
            assert number not in self.kept

    def rollback(self):
        """It may refuse, as it does after a compaction. If not, it takes out just the last run."""
        last = len(self.manifest().runs)
        if self.command("rollback") == 0:
            self.commit(self.current.without([r for r in self.current.records if r[1] == last]))

    def check(self):
        """Each version is gone or holds what it always held, and its counts are true."""
        assert not self.has_committed()
        for number in range(1, self.number + 1):
            try:
                manifest = shardmill.read_manifest(self.out, version=number)
            except shardmill.VersionError:
                assert number not in self.kept
                continue
            expected = self.versions[number]
            examples = list(shardmill.iter_examples(self.out, "train", version=number))
            assert sorted(example["word"].decode() for example in examples) == expected.words
            assert not self.purged & {*expected.words}
            split = manifest.splits["train"]
            assert split.num_records == len(examples)
            labels = collections.Counter(str(example["folder"]) for example in examples)
            assert manifest["splits"]["train"]["label_counts"] == labels
            sizes = {
                n: sum(own["num_records"] for own in run["splits"].values())
                for n, run in enumerate(manifest.runs, 1)
            }
            assert collections.Counter(sizes) == collections.Counter(r for _, r in expected.records)
        if self.number:
            assert words(self.out) == self.current.words
            assert self.manifest()["keep_versions"] == self.keep


def step(files, data_set, luck):
    index, name = luck.randrange(999), luck.choice(["1.txt", "2.txt", "3.txt"])
    place = luck.choice(["day1", "day2", "day1/sub"]), luck.choice(["cat", "dog"])
    spelling = luck.choice(["folder", "glob", "files", "below", "packed"])
    copy, keep = luck.choice([shutil.copy, shutil.copy2]), luck.choice([None, None, None, 1, 3, 4])
    by = luck.choice(["id", "id", "group", "run", "run"])
    is_killed = luck.random() < 0.35
    moments = {kind: luck.randrange(n) if is_killed else None for kind, n in MAX_CHANGES.items()}

    def run(flag):
        data_set.run(*files.delivery(spelling, index), flag, keep, moments["job"])

    steps = {
        "add": (7, lambda: files.add(place, name)),
        "move": (2, lambda: files.transfer(index, place, shutil.move)),
        "copy": (2, lambda: files.transfer(index, place, copy)),
        "touch": (2, lambda: files.touch(index)),
        "edit": (1, lambda: files.write(files.pick(index))),
        "link": (1, lambda: files.link(index)),
        "append": (8, lambda: run("append")),
        "overwrite": (2, lambda: run("overwrite")),
    }
    if data_set.number:
        steps |= {
            "remove": (3, lambda: data_set.remove(by, index, moments["remove"])),
            "compact": (3, lambda: data_set.compact(moments["compact"])),
            "restore": (3, lambda: data_set.restore(index, moments["restore"])),
            "rollback": (1, data_set.rollback),
        }
    [chosen] = luck.choices(list(steps), [weight for weight, _ in steps.values()])
    print(">", chosen, place, name, index, spelling, keep, by, is_killed)  # shown if the test fails
    steps[chosen][1]()


def test_the_data_set_holds_what_the_model_says(tmp_path, sequence):
    files, data_set, luck = Input(tmp_path), DataSet(tmp_path / "out"), random.Random(sequence)
    for _ in range(40):
        step(files, data_set, luck)
        data_set.check()
