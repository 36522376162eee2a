"""A run's results on disk, and what it takes to resume one.

While a run lasts, each finished chunk of prompts is one file in OUTPUT.partial, written whole or not
at all, by the one run that holds that folder's lock. When all are there they become OUTPUT. So a run
can be stopped anywhere, and no row is lost or doubled.
"""

import errno
import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from pathsum.errors import PathsumError, need_extra
from pathsum.files import check_output, is_temporary, replacing
from pathsum.many.run_format import (
    FORMAT,
    Outcome,
    Setting,
    adds_up,
    not_a_run,
    read_key,
    read_setting,
)
from pathsum.many.run_tables import SUFFIXES, FinishedRun, is_parquet, write_run

SUFFIX = ".partial"

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


class PartialRun:
    """The folder OUTPUT.partial. `setting` is known after `read` or `begin`."""

    setting: Setting

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checked = True  # whether each chunk has a hash
        self._manifest, self._lock_file = path / "run.json", path / ".lock"
        self._key = cache(read_key)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system takes the lock back when its process ends, so a killed run blocks nothing."""
        if self.path.exists() and not self.path.is_dir():
            raise not_a_run(self.path, "it is not a folder")
        lock = FileLock(self._lock_file, timeout=0)
        try:
            self.path.mkdir(exist_ok=True)
            self._acquire(lock)
        except OSError as error:
            raise PathsumError(
                f"{self.path} could not be written: {error.strerror}. Put that right, and run the "
                "same command again."
            ) from None
        try:
            yield
        finally:
            # Windows cannot delete the file of a held lock, but deletes it on release.
            with suppress(OSError):
                if not self._manifest.exists():
                    self._lock_file.unlink()
            lock.release()
            with suppress(OSError):
                self.path.rmdir()

    @property
    def begun(self) -> bool:
        return any(self.path.glob("[!.]*"))

    def begin(self, setting: Setting) -> None:
        self.setting = setting
        _write(self._manifest, [FORMAT, setting.model, setting.text])

    def read(self) -> Setting:
        manifest = _read(self._manifest)
        if not isinstance(manifest, list) or len(manifest) < 3:
            raise not_a_run(self.path, f"its {self._manifest.name} is missing or damaged")
        self.setting, self.checked = read_setting(self.path, *manifest[:3]), manifest[0] != 1
        return self.setting

    def holds(self, setting: Setting) -> bool:
        with suppress(PathsumError):
            return PartialRun(self.path).read() == setting
        return False

    def chunks(self) -> list[int]:
        names = (file.stem for file in self.path.glob("*.json"))
        return sorted(int(name) for name in names if re.fullmatch("[0-9]+", name))

    def load(self, chunk: int) -> list[Outcome] | None:
        """None for a chunk that is missing, damaged, or from another place or run."""
        found = _read(self._file(chunk))
        if isinstance(found, dict):
            outcomes = found.get("outcomes", [])
            if found.get("hash") == self._hash(chunk, outcomes):
                return list(map(self._outcome, outcomes))
        return None if self.checked else self._unchecked(found)

    def save(self, chunk: int, outcomes: list[Outcome]) -> None:
        if not self.holds(self.setting):
            raise PathsumError(
                f"{self.path} was deleted or changed while this run lasted. Run the same command again."
            )
        stored = [
            (*facts, [(key.question, key.name, value) for key, value in rows])
            for *facts, rows in outcomes
        ]
        content = {"format": FORMAT, "hash": self._hash(chunk, stored), "outcomes": stored}
        _write(self._file(chunk), content)

    def forget(self, chunk: int) -> None:
        self._file(chunk).unlink(missing_ok=True)

    def clear(self) -> None:
        """Delete what a run put here, and nothing else. The setting goes last."""
        with suppress(OSError):
            for file in filter(is_temporary, list(self.path.iterdir())):
                file.unlink()
            for chunk in self.chunks():
                self.forget(chunk)
            self._manifest.unlink()

    def _acquire(self, lock: FileLock) -> None:
        try:
            lock.acquire()
        except Timeout:
            raise PathsumError(
                f"Another run is writing {self.path.with_suffix('')}, though it may be suspended. "
                "Let it finish, or end it and run this again, or give another output."
            ) from None
        except (NotImplementedError, OSError) as error:
            # Some network file systems have no locks. Chunks are checked as they become the
            # output, so there a second writer can waste work, but cannot make it wrong.
            if isinstance(error, OSError) and error.errno not in _NO_LOCKS:
                raise

    def _file(self, chunk: int) -> Path:
        return self.path / f"{chunk}.json"

    def _outcome(self, stored: Any) -> Outcome:
        *facts, rows = stored
        keyed = [(self._key(question, name), value) for question, name, value in rows]
        return Outcome._make([*facts, keyed])

    def _hash(self, chunk: int, outcomes: object) -> str:
        said = json.dumps([self.setting.model, self.setting.text, chunk, outcomes])
        return hashlib.sha256(said.encode()).hexdigest()[:16]

    def _unchecked(self, found: Any) -> list[Outcome] | None:
        """A chunk of format 1 is a bare list of outcomes."""
        options = self.setting.options
        with suppress(TypeError, ValueError):
            outcomes = list(map(self._outcome, found))
            if outcomes and all(adds_up(outcome, options) for outcome in outcomes):
                return outcomes
        return None


def _read(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None


def _write(file: Path, content: object) -> None:
    with replacing(file) as temporary:
        temporary.write_text(json.dumps(content), "utf-8")


class Store:
    """Either the run is `finished`, or its chunks are in `folder`. Get one from `storing`."""

    def __init__(self, path: Path, folder: PartialRun, finished: FinishedRun | None) -> None:
        self.path, self.folder, self.finished = path, folder, finished
        # A run keeps the setting that it began with, and so claims no check that it did not have.
        self.setting = (finished or folder).setting
        self.place = path if finished else folder.path
        self._rows: dict[int, int] = {}
        self._saved: list[int] = []

    def load(self, chunk: int) -> list[Outcome] | None:
        """A finished chunk. One that is missing or damaged is simply done again."""
        outcomes = self.folder.load(chunk)
        if outcomes is not None:
            self._rows[chunk] = _rows_in(outcomes)
        return outcomes

    def save(self, chunk: int, outcomes: list[Outcome]) -> None:
        self.folder.save(chunk, outcomes)
        self._rows[chunk] = _rows_in(outcomes)
        self._saved.append(chunk)

    def take_back(self) -> None:
        """Forget the chunks that were saved since the store was opened."""
        for chunk in self._saved:
            self.folder.forget(chunk)

    def finish(self, chunks: int) -> None:
        rows = sum(self._rows[chunk] for chunk in range(chunks))
        with replacing(self.path, self.folder.path, overwrite=False) as temporary:
            write_run(temporary, self.setting, map(self.as_it_was, range(chunks)), rows)
        self.folder.clear()

    def tidy(self) -> None:
        """A run that was killed as it finished leaves its chunks beside a whole output."""
        if self.folder.holds(self.setting):
            with suppress(PathsumError), self.folder.locked():
                self.folder.clear()

    def as_it_was(self, chunk: int) -> list[Outcome]:
        outcomes = self.folder.load(chunk)
        if outcomes is None or _rows_in(outcomes) != self._rows[chunk]:
            raise PathsumError(
                f"Chunk {chunk} in {self.folder.path} was deleted or changed while this run lasted. "
                "Run the same command again: only what is missing will be done."
            )
        return outcomes


@contextmanager
def storing(output: Path, model: str, options: dict[str, Any]) -> Iterator[Store]:
    path = check_output(output, *SUFFIXES)
    if is_parquet(path):
        need_extra("pyarrow", "parquet", "Writing Parquet")
    wanted = Setting(model, json.loads(json.dumps(options)))
    folder = PartialRun(path.with_name(path.name + SUFFIX))
    with ExitStack() as stack:
        if not path.exists():
            stack.enter_context(folder.locked())
        # Another run may have finished just before the lock was taken.
        if path.exists():
            stack.close()
            finished = FinishedRun(path)
            finished.setting.check_is(wanted, path)
            yield Store(path, folder, finished)
            return
        if folder.begun:
            folder.read().check_is(wanted, folder.path)
        else:
            folder.begin(wanted)
        try:
            yield Store(path, folder, None)
        finally:
            # A run that has stored nothing should not keep another from its output.
            if not folder.chunks() and folder.holds(folder.setting):
                folder.clear()


def _rows_in(outcomes: list[Outcome]) -> int:
    return sum(len(outcome.rows) for outcome in outcomes)
