"""The user's files: one way to read their text, and one way to write them.

A reader sees the old file or the new one, and never half of either. An output never takes the place
of a model's file or of an input.
"""

import csv
import io
import json
import os
import re
import secrets
import shutil
import stat
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, TextIO

from pathsum.errors import PathsumError
from pathsum.text import quote

FIGURES = (".svg", ".png", ".pdf")
MOST_BYTES = 1 << 28
LINES_ABOVE_A_HEADER = 50

_LONGEST_HEADER = 1 << 16
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_HOW_TO_SAVE = 'Save it as UTF-8, which a spreadsheet calls "CSV UTF-8".'
# A folder that has one of these holds a model, an adapter, a dictionary or a tokenizer.
_OF_A_MODEL = re.compile(r".*\.(safetensors|bin|pth)|tokenizer\.(json|model)|merges\.txt")
# These would change how it is loaded, even if they were not there before.
_SETTINGS = re.compile(
    r"((adapter_|generation_|tokenizer_)?config|cfg|tokenizer|vocab|added_tokens|special_tokens_map"
    r"|.*\.index)\.json"
)
# How a result, a circuit and a graph begin.
_OUR_JSON = re.compile(rb'\{\s*"(schema|pathsum_format|directed)":')

# What this process has read. A result may be saved long after the call that read its prompts.
_inputs: set[tuple[int, ...]] = set()


@contextmanager
def decoding(file: BinaryIO, name: object) -> Iterator[TextIO]:
    """UTF-8, 16 or 32, with or without a byte-order mark. Line ends are left as they are."""
    # JSON's rule for telling these apart serves any text that has a mark or starts in ASCII.
    encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    try:
        with io.TextIOWrapper(file, encoding, newline="") as text:
            yield text
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding)[-30:]
        where = f"after {quote(before)}" if before else "at its start"
        raise PathsumError(
            f"{name} has a byte that is not Unicode, {where}. {_HOW_TO_SAVE}"
        ) from None


def decoded(data: bytes, name: object) -> str:
    """The text, with plain line ends."""
    if data.startswith(_WORKBOOKS):
        raise PathsumError(f"{name} is not a text file. If it is a workbook, save it as CSV UTF-8.")
    with decoding(io.BytesIO(data), name) as file:
        text = file.read()
    if "\0" in text:
        raise PathsumError(f"{name} is not a text file, as it has a null byte. {_HOW_TO_SAVE}")
    return re.sub("\r+\n|\r", "\n", text).lstrip("\ufeff").removesuffix("\x1a")


def read_text(path: Path) -> str:
    """An input's text."""
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1) if path.stat().st_size <= MOST_BYTES else None
    except OSError as error:
        raise PathsumError(f"{path} cannot be read: {error.strerror}. Check the name.") from None
    if data is None or len(data) > MOST_BYTES:
        raise PathsumError(f"{path} is over 256 MB. Split it into several files.")
    protect(path)
    return decoded(data, path)


def split_header(line: str) -> tuple[list[str], str]:
    """A table's column names and its delimiter, which is the one that gives the most names.

    The rows are left out of it. Prompts are full of commas and quotes, which mislead csv.Sniffer.
    """
    # Where a comma marks decimals, a spreadsheet saves with semicolons.
    options = [(_cells(line, delimiter), delimiter) for delimiter in ",\t;|"]
    return max(options, key=lambda option: len(option[0]))


def find_header(file: TextIO, names: Collection[str]) -> tuple[int, list[str], str]:
    """Read past any title, to a header with one of these names: its line, its names and its delimiter.

    If there is none, it has no names.
    """
    for number in range(1, LINES_ABOVE_A_HEADER + 1):
        cells, delimiter = split_header(file.readline(_LONGEST_HEADER))
        columns = [cell.strip().lower() for cell in cells]
        if sum(map(bool, columns)) > 1 and any(name in columns for name in names):
            return number, columns, delimiter
    return 0, [], ","


def _cells(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []


def protect(path: Path) -> None:
    """Let no output of this process replace the file, under any name, while it is as it is now."""
    with suppress(OSError):
        _inputs.add(_identity(path.stat()))


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def check_output(path: str | os.PathLike[str], *suffixes: str) -> Path:
    """Refuse, before any work is done, a place that cannot be written or must not be."""
    file = Path(path)
    if file.suffix.lower() not in suffixes:
        raise PathsumError(f"{file} must end in {' or '.join(suffixes)}, which sets its format.")
    try:
        fault = _fault(file, Path(os.path.realpath(file)))
    except (OSError, ValueError) as error:
        fault = getattr(error, "strerror", None) or str(error)
    if fault:
        raise PathsumError(f"{file} cannot be written: {fault}. Give another name.")
    return file


def _fault(file: Path, target: Path) -> str | None:
    if not target.parent.is_dir() or not os.access(target.parent, os.W_OK):
        return "it is not in a folder that you can write to"
    if _is_of_a_model(file) or _is_of_a_model(target):
        return "it looks like the file of a model, an adapter or a dictionary"
    try:
        status = target.stat()
    except FileNotFoundError:
        return None
    if not stat.S_ISREG(status.st_mode):
        return "it is not a plain file"
    if target.suffix.lower() != file.suffix.lower():
        return f"it is a link to {target}, which is another kind of file and would be lost"
    if _identity(status) in _inputs:
        return "it was read as an input, and would be lost"
    return None


def _is_of_a_model(file: Path) -> bool:
    """Results may be kept beside a model. Any other JSON there is taken for its own."""
    if file.suffix.lower() != ".json":
        return False
    is_setting = _SETTINGS.fullmatch(file.name.lower()) is not None
    is_anothers = file.is_file() and not _OUR_JSON.match(start_of(file))
    if is_setting and is_anothers:
        return True
    return (is_setting or is_anothers) and any(map(_OF_A_MODEL.fullmatch, os.listdir(file.parent)))


def start_of(file: Path) -> bytes:
    """Enough of a file to tell whether pathsum wrote it, or nothing if it cannot be read."""
    with suppress(OSError), file.open("rb") as opened:
        return opened.read(1024)
    return b""


def is_temporary(file: Path) -> bool:
    """Whether `replacing` made this. A process that is killed leaves one behind."""
    return re.fullmatch(r"\.[0-9a-f]{12}", file.stem) is not None


@contextmanager
def replacing(path: Path, scratch: Path | None = None, *, overwrite: bool = True) -> Iterator[Path]:
    """A temporary file, beside `path` or in `scratch`, that becomes `path` if all goes well.

    If `path` is a symbolic link, it stays one, and its target is replaced.
    """
    target = Path(os.path.realpath(path))
    # A link may lead to another file system, and no file can be renamed across two.
    folder = target.parent if scratch is None or os.path.islink(path) else scratch
    temporary = folder / f".{secrets.token_hex(6)}{path.suffix}"
    try:
        existed = target.exists()
        if existed and overwrite and not os.access(target, os.W_OK):
            raise PermissionError("it is read-only")
        temporary.touch(0o600 if existed else 0o666, exist_ok=False)
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            if not overwrite:
                raise PathsumError(
                    f"{path} appeared while it was being made, and was left as it is. If it is "
                    "something else, move it away. Then run the same command again."
                )
            with suppress(OSError):  # Some file systems have none. The file then stays private.
                _copy_permissions(target, temporary)
        temporary.replace(target)
    except OSError as error:
        raise PathsumError(
            f"{path} could not be written: {error.strerror or error}. Nothing that was there is "
            "lost. Put that right, and run the same command again."
        ) from None
    finally:
        with suppress(OSError):
            temporary.unlink()


def _copy_permissions(old: Path, new: Path) -> None:
    """Its owner and group as far as we may set them, its mode, and on Linux its access list."""
    was, written = old.stat(), new.stat()
    if (was.st_uid, was.st_gid) != (written.st_uid, written.st_gid):
        with suppress(OSError):
            os.chown(new, -1, was.st_gid)
            os.chown(new, was.st_uid, -1)
    if new.stat().st_gid == was.st_gid:
        shutil.copystat(old, new)
        os.utime(new)
    else:  # Another group must not gain what that one was allowed.
        new.chmod(was.st_mode & 0o707 | (was.st_mode & 0o007) << 3)
