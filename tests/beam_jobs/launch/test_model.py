"""Random sequences of what people do to their input, against a plain model of the data set.

`make test-faults` runs 1,000 steps.
"""

import contextlib
import itertools
import os
import random
import shutil

from beam_jobs import JobError
from tests.beam_jobs.output import disk_changes
from tests.inputs import write_tar
from tests.words import Words, words

# An overwrite makes about this many changes, so a kill may come before or after its commit.
MAX_CHANGES = 50


class Killed(BaseException):
    pass


def dying_at(count):
    """From this change to the output on, none takes effect, as if the process were gone."""
    changes = itertools.count()

    def die_or_change(do_it, step, paths):
        if next(changes) >= count:
            raise Killed
        do_it()

    return disk_changes.intercepted(die_or_change)


class Nights:
    """Every version of a file is one word that no other has.

    `held` is the words in the data set, and `seen` the word that each place held at the last run.
    """

    def __init__(self, folder):
        self.folder, self.source, self.out = folder, folder / "in", folder / "out"
        self.numbers, self.held, self.seen = itertools.count(1), [], {}
        self.add(("day1", "cat"), "1.txt")

    def pick(self, index):
        files = sorted(p for p in self.source.rglob("*.txt") if not p.is_symlink())
        return files[index % len(files)]

    def free_path(self, place, name):
        path = self.source.joinpath(*place, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        return None if os.path.lexists(path) else path

    def write(self, path):
        number = next(self.numbers)
        path.write_text(f"{number:05d}")  # all of one size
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

    def run(self, how, index, fate=None, **flag):
        source, found = self.delivery(how, index)
        kept = self.held if "append" in flag else []
        new = {place: word for place, word in found.items() if word not in kept}
        edited = [place for place in new if kept and place in self.seen]
        expected = sorted([*kept, *new.values()])
        try:
            with fate or contextlib.nullcontext():
                Words(input=source, output=self.out, **flag).run(quiet=True)
        except (Killed, RuntimeError) as error:
            assert "Killed" in repr(error)  # Beam wraps what a step raises
            if self.now() == self.held != expected:
                return
            # It died behind its commit, or changes no record: the same command ends the work.
            Words(input=source, output=self.out, **flag).run(quiet=True)
        except JobError as error:
            assert any(place in str(error) for place in edited), error
            return
        # A place in an archive counts only once its member has gone in from there.
        assert not [place for place in edited if "all.tar" not in place]
        was_rebuilt = "overwrite" in flag and expected != self.held
        self.held, self.seen = expected, ({} if was_rebuilt else self.seen) | found

    def now(self):
        return words(self.out) if (self.out / "manifest.json").exists() else []

    def step(self, luck):
        index, name = luck.randrange(99), luck.choice(["1.txt", "2.txt", "3.txt"])
        place = luck.choice(["day1", "day2", "day1/sub"]), luck.choice(["cat", "dog"])
        spelling = luck.choice(["folder", "glob", "files", "below", "packed"])
        flag = luck.choice(["append", "append", "overwrite"])
        death = dying_at(index % MAX_CHANGES)
        steps = {
            "add": (4, lambda: self.add(place, name)),
            "move": (2, lambda: self.transfer(index, place, shutil.move)),
            "copy": (
                2,
                lambda: self.transfer(index, place, luck.choice([shutil.copy, shutil.copy2])),
            ),
            "touch": (2, lambda: self.touch(index)),
            "edit": (1, lambda: self.write(self.pick(index))),
            "link": (1, lambda: self.link(index)),
            "append": (5, lambda: self.run(spelling, index, append=True)),
            "overwrite": (1, lambda: self.run(spelling, index, overwrite=True)),
            "kill": (2, lambda: self.run(spelling, index, death, **{flag: True})),
        }
        [chosen] = luck.choices(list(steps), [weight for weight, _ in steps.values()])
        print(chosen, place, name, index, spelling, flag)  # shown if the test fails
        steps[chosen][1]()


def test_the_data_set_holds_what_the_model_says(tmp_path, sequence):
    nights, luck = Nights(tmp_path), random.Random(sequence)
    for _ in range(40):
        nights.step(luck)
        assert nights.now() == nights.held
