"""Whatever befalls a stored run, its output equals an undisturbed run's, or else the command fails
with a clear message and destroys nothing.

Each writer is a real `Model.run` in a thread, which is suspended whenever it has written a file
and not yet put it in place.
"""

import errno
import functools
import json
import os
import random
import re
import shutil
import tempfile
import threading
from pathlib import Path
from queue import SimpleQueue

import filelock
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

import pathsum
from pathsum import PathsumError

# A chunk holds 64 rows. Most of these are skipped, which is quick, and takes one row to store.
FILLING = ["z"] * 62
PROMPTS = ["a b", "= b a", *FILLING, "z", "b b a", "", *FILLING, "a a b", "b ="]
# The same command, then with one input changed: a weight, a token's name, a prompt, an option.
COMMANDS = ["same", "weight", "tokens", "prompt", "option"]
commands = st.sampled_from(["same"] * 4 + COMMANDS)
damages = st.sampled_from(["digit", "delete", "cut", "copy"])
# A run writes its setting, three chunks and its output, so it is suspended five times.
some_steps = st.sampled_from([3, 4, 1, 5, 2])
# Small numbers are drawn most, and would always pick the start of a file.
choices = st.integers(0, 10_000).map(lambda seed: random.Random(seed).randrange(10_000))


@functools.cache
def toy(command):
    head = {"ov": [[0, 1], [1, 0]], "qk": [[1, 0], [0, 3 if command == "weight" else 2]]}
    tokens = ["b", "a", "="] if command == "tokens" else ["a", "b", "="]
    embed, unembed = [[1, 0], [0, 1], [1, 1]], [[1, 0, 0], [0, 1, 0]]
    return pathsum.from_matrices(embed, unembed, [[head]], tokens=tokens)


def run(command, output):
    prompts = [*PROMPTS[:-1], "a ="] if command == "prompt" else PROMPTS
    return toy(command).run(prompts, target="a", raw=command == "option", output=output)


def numbers(result):
    found = {row.name: row.value for row in result}
    found |= {total["line"]: total["total"] for total in result.totals}
    return found | {"low": result.interval[0], "skipped": len(result.skipped)}


class Writer(threading.Thread):
    def __init__(self, command, output):
        super().__init__(daemon=True)
        self.command, self.output, self.ending = command, output, None
        self.orders, self.waits = SimpleQueue(), SimpleQueue()

    def run(self):
        try:
            self.ending = run(self.command, self.output)
        except BaseException as error:
            self.ending = error
        self.waits.put(None)

    def suspend(self):
        self.waits.put(None)
        if fault := self.orders.get():
            raise fault

    def step(self, fault=None):
        """Go on to the next place where it is suspended, or to its end."""
        if self.ident is None:
            self.start()
        else:
            self.orders.put(fault)
        self.waits.get(timeout=60)


def files_in(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@functools.cache
def undisturbed(command):
    """Its numbers, its output, and every file that it had in its folder on the way."""
    with tempfile.TemporaryDirectory() as scratch:
        writer, kept = Writer(command, Path(scratch, "out.csv")), {}
        while writer.ending is None:
            kept |= {file.name: data for file, data in files_in(Path(scratch)).items()}
            writer.step()
        kept = {name: data for name, data in kept.items() if not name.startswith(".")}
        return numbers(writer.ending), writer.output.read_bytes(), kept


class StoredRun(RuleBasedStateMachine):
    seen: set[str]

    def __init__(self):
        super().__init__()
        self.home = Path(tempfile.mkdtemp())
        self.output, self.folder = self.home / "out.csv", self.home / "out.csv.partial"
        self.writers, self.patch = [], pytest.MonkeyPatch()
        self.owner = None  # the command whose rows are all in the output, in any order

    @initialize(locks=st.sampled_from([True, True, False]), steps=st.sampled_from([3, 4, 5]))
    def file_system(self, locks, steps):
        def no_locks(*_):
            raise OSError(errno.ENOLCK, "No locks available")

        if not locks:
            self.patch.setattr(filelock.FileLock, "acquire", no_locks)
        self.start("same", steps)

    @precondition(lambda self: len(self.writers) < 3)
    @rule(command=commands, steps=some_steps)
    def start(self, command, steps):
        writer = Writer(command, self.output)
        self.writers.append(writer)
        self.go_on(len(self.writers) - 1, steps)

    @rule(command=commands)
    def run_to_the_end(self, command):
        must_work = not self.writers and self.is_free_for(command)
        self.start(command, 99)
        assert not must_work or self.owner == command

    @precondition(lambda self: self.writers)
    @rule(which=choices, steps=some_steps)
    def go_on(self, which, steps):
        writer = self.writers[which % len(self.writers)]
        for _ in range(steps):
            if writer.ending is None:
                self.step(writer)

    @precondition(lambda self: self.writers)
    @rule(which=choices, fault=st.sampled_from(["Ctrl-C", "full disk"]))
    def stop(self, which, fault):
        full = OSError(errno.ENOSPC, "No space left on device")
        writer = self.writers[which % len(self.writers)]
        self.step(writer, full if fault == "full disk" else STOP)

    @precondition(lambda self: self.writers)
    @rule(which=choices)
    def kill(self, which):
        """A killed process tidies nothing, so what the thread tidies on its way out is put back."""
        before = files_in(self.home)
        self.writers.pop(which % len(self.writers)).step(STOP)
        for file, data in before.items():
            if not file.exists():
                file.parent.mkdir(exist_ok=True)
                file.write_bytes(data)
        self.seen.add("killed")

    @precondition(lambda self: any(self.folder.glob("[0-9]*.json")))
    @rule(which=choices, where=choices, how=damages)
    def damage_a_chunk(self, which, where, how):
        chunks = sorted(self.folder.glob("[0-9]*.json"))
        file = chunks[which % len(chunks)]
        data = file.read_bytes()
        if how == "delete":
            file.unlink()
        elif how == "copy":
            file.with_stem(str(where % 4)).write_bytes(data)
        else:
            file.write_bytes(
                data[: where % (len(data) + 1)] if how == "cut" else retyped(data, where)
            )

    @precondition(lambda self: self.writers and any(self.folder.glob("[0-9]*.json")))
    @rule(which=choices, where=choices, how=damages)
    def damage_a_chunk_behind_a_writers_back(self, which, where, how):
        self.damage_a_chunk(which, where, how)
        self.go_on(which, 99)

    @precondition(lambda self: self.folder.exists())
    @rule(how=st.sampled_from(["cut its setting", "delete it"]))
    def damage_the_folder(self, how):
        if how == "delete it":
            shutil.rmtree(self.folder)
        else:
            (self.folder / "run.json").write_text("[2, ")

    @precondition(lambda self: self.owner)
    @rule(where=choices, how=st.sampled_from(["sort", "sort", "cut", "drop", "double", "value"]))
    def edit_the_output(self, where, how):
        header, *lines = self.output.read_bytes().splitlines(keepends=True)
        line = where % len(lines)
        if how == "sort":
            random.Random(where).shuffle(lines)
        elif how == "cut":
            lines[line:] = [lines[line][: where % (len(lines[line]) - 2)]]
        elif how == "value":
            before, _, *after = lines[line].rsplit(b",", 4)
            lines[line] = b",".join([before, b"0.123", *after])
        else:
            lines[line : line + 1] = [] if how == "drop" else [lines[line]] * 2
        self.output.write_bytes(b"".join([header, *lines]))
        self.owner = self.owner if how == "sort" else None

    @precondition(lambda self: self.output.exists())
    @rule()
    def open_and_then_delete_the_output(self):
        if self.owner:
            opened = numbers(pathsum.open_run(self.output))
            assert opened == pytest.approx(undisturbed(self.owner)[0], abs=1e-12)
        else:
            with pytest.raises(PathsumError):
                pathsum.open_run(self.output)
        self.output.unlink()
        self.owner = None

    def is_free_for(self, command):
        if self.output.exists():
            return self.owner == command
        setting = self.folder / "run.json"
        if setting.exists():
            return setting.read_bytes() == undisturbed(command)[2]["run.json"]
        return not any(self.folder.glob("[0-9]*.json"))

    def step(self, writer, fault=None):
        before = files_in(self.home)
        writer.step(fault)
        if writer.ending is not None:
            self.writers.remove(writer)
        after, (wanted, output, _) = files_in(self.home), undisturbed(writer.command)
        if self.output in before:
            assert after[self.output] == before[self.output]
        elif self.output in after:
            assert after[self.output] == output
            self.owner = writer.command
        if isinstance(writer.ending, pathsum.Result):
            assert numbers(writer.ending) == pytest.approx(wanted, abs=1e-12)
            assert self.owner == writer.command
            self.seen.add("read" if self.output in before else "written")
            return
        # Until a run has succeeded, no sound chunk of the run that owns the folder may go.
        for command in COMMANDS:
            sound = {self.folder / name: data for name, data in undisturbed(command)[2].items()}
            if before.get(self.folder / "run.json") == sound.pop(self.folder / "run.json"):
                assert all(
                    after.get(f) == data for f, data in sound.items() if before.get(f) == data
                )
        if writer.ending is not None and writer.ending is not STOP:
            assert isinstance(writer.ending, PathsumError), repr(writer.ending)
            message = str(writer.ending)
            assert str(self.output) in message
            self.seen.update(cause for cause in CAUSES if cause in message)

    def teardown(self):
        try:
            for _ in range(len(self.writers)):
                self.go_on(-1, 99)
            # Whatever is left must let its own command finish.
            if command := next(filter(self.is_free_for, COMMANDS), None):
                self.run_to_the_end(command)
        finally:
            self.patch.undo()
            shutil.rmtree(self.home)


STOP = KeyboardInterrupt()
CAUSES = {
    "Another run is writing",
    "another model",
    "other options",
    "only what is missing will be done",
    "not as its run wrote it",
}


def retyped(data, where):
    digits = [found.start() for found in re.finditer(rb"[0-9]", data)]
    if not digits:
        return data
    at = digits[where % len(digits)]
    return data[:at] + (b"7" if data[at : at + 1] != b"7" else b"3") + data[at + 1 :]


def test_a_stored_run_is_right_or_refused_and_nothing_is_destroyed(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: threading.current_thread().suspend())
    assert len({json.dumps(list(undisturbed(c)[0].values())) for c in COMMANDS}) == len(COMMANDS)
    StoredRun.seen = set()
    run_state_machine_as_test(StoredRun, settings=settings(max_examples=60, stateful_step_count=15))
    # The law would also hold of a store that refused everything, or a search that met nothing.
    assert StoredRun.seen == {"written", "read", "killed", *CAUSES}
