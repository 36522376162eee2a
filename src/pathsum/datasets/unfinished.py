"""The folder of a run that has not finished: its setting, its lock, and a file for each chunk."""

import errno
import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from pathsum.datasets.run_format import FORMAT, Outcome, Setting, adds_up, not_a_run, read_setting
from pathsum.errors import PathsumError
from pathsum.files import is_temporary, replacing

SUFFIX = ".partial"

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)


class Folder:
    """`setting` is known after `read` or `begin`."""

    setting: Setting

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checked = True  # whether each chunk has a hash
        self._manifest, self._lock_file = path / "run.json", path / ".lock"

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
            return Folder(self.path).read() == setting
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
                return [Outcome(*outcome) for outcome in outcomes]
        return None if self.checked else self._unchecked(found)

    def save(self, chunk: int, outcomes: list[Outcome]) -> None:
        if not self.holds(self.setting):
            raise PathsumError(
                f"{self.path} was deleted or changed while this run lasted. Run the same command again."
            )
        content = {"format": FORMAT, "hash": self._hash(chunk, outcomes), "outcomes": outcomes}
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

    def _hash(self, chunk: int, outcomes: object) -> str:
        said = json.dumps([self.setting.model, self.setting.text, chunk, outcomes])
        return hashlib.sha256(said.encode()).hexdigest()[:16]

    def _unchecked(self, found: Any) -> list[Outcome] | None:
        """A chunk of format 1 is a bare list of outcomes."""
        options = self.setting.options
        with suppress(TypeError, ValueError):
            outcomes = [Outcome(*outcome) for outcome in found]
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
