"""What a cluster's workers do: each loads the model once, and runs the batches that it is sent.

A name or a folder can come to mean other weights, and a worker can outlive an upgrade. So all work
says which model and which pathsum it is for, and a worker checks both.
"""

import hashlib
import pickle
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import pathsum
from pathsum.circuits.experiment import Batch, Spread
from pathsum.edits.replacements import Ablation
from pathsum.errors import PathsumError, need_extra
from pathsum.many import cluster
from pathsum.model import loading
from pathsum.model.cases import Case
from pathsum.model.fingerprint import Fingerprint, fingerprint
from pathsum.model.loading import Loaded
from pathsum.model.torch_settings import shielded

Work = TypeVar("Work")
Done = TypeVar("Done")

Origin = tuple[str, str | None, str, str]  # name, revision, device, dtype


class Wanted(NamedTuple):
    """A model to load, and how to know it: by its fingerprint, or a revision by its commit."""

    origin: Origin
    fingerprint: Fingerprint | None = None
    commit: str | None = None


def _version() -> str:
    """With a hash of the code, as two clones of one version may differ."""
    package, digest = Path(pathsum.__file__).parent, hashlib.sha256()
    for name in sorted(file.relative_to(package).as_posix() for file in package.rglob("[!.]*.py")):
        digest.update((package / name).read_bytes().replace(b"\r\n", b"\n"))
    return f"{pathsum.__version__}+{digest.hexdigest()[:8]}"


VERSION = _version()

_LOADING = threading.Lock()
_held: dict[Wanted, Loaded] = {}


def loaded(wanted: Wanted) -> Loaded:
    with _LOADING:  # A worker's threads share one copy.
        try:
            if wanted in _held:
                _held[wanted].check_files()
        except PathsumError:
            _held.clear()  # Loading it again shows whether the files hold the wanted model now.
        if wanted not in _held:
            _held.clear()
            _held[wanted] = _checked(loading.load(*wanted.origin), wanted)
        return _held[wanted]


def _checked(model: Loaded, wanted: Wanted) -> Loaded:
    if wanted.commit not in (None, model.revision):
        raise PathsumError(
            f"Revision {wanted.origin[1]} of {model.name} was commit {wanted.commit} when the run "
            f"began, but was then loaded as {model.revision}. Give the commit as the revision."
        )
    if wanted.fingerprint and (found := fingerprint(model)) != wanted.fingerprint:
        pairs = zip(Fingerprint._fields, found, wanted.fingerprint, strict=True)
        parts = " and ".join(part for part, theirs, ours in pairs if theirs != ours)
        raise PathsumError(
            f"A worker finds another model at {wanted.origin[0]} than the one loaded here (other "
            f"{parts}). Load it again if it has changed, or give the workers the same files."
        )
    return model


def spread(
    client: Any, function: Callable[[Work], Done], chunks: Iterable[tuple[int, Work]]
) -> Iterator[tuple[int, Done]]:
    """Each chunk's number and result, as they finish on workers that have this very pathsum."""
    dumps, ours = need_extra("cloudpickle", "cluster", "Running on a cluster").dumps, VERSION

    # Another pathsum may not even unpickle our work. So that travels as bytes, and this function,
    # which is sent whole because it is nested, uses only what every release has.
    def check_and_do(parcel: bytes) -> Any:
        try:
            workers: Any = import_module("pathsum.api.workers")
        except ImportError:
            workers = None
        if (theirs := getattr(workers, "VERSION", "of an earlier release")) != ours:
            raise PathsumError(
                f"A worker has pathsum {theirs}, and this is {ours}. Install the same one "
                "everywhere, and start the workers again."
            )
        return workers.unpack_and_do(parcel)

    parcels = ((number, dumps((function, work))) for number, work in chunks)
    return cluster.spread(client, check_and_do, parcels)


@shielded
def unpack_and_do(parcel: bytes) -> Any:
    function, work = pickle.loads(parcel)
    return function(work)


@contextmanager
def spreading(model: Loaded, client: Any) -> Iterator[Spread | None]:
    if client is None:
        yield None
        return
    if model.origin is None:
        raise PathsumError("A cluster needs a model that was loaded by name or folder.")
    with cluster.connected(client) as connection:
        yield partial(_in_order, connection, Wanted(model.origin, fingerprint(model)))


def _in_order(
    client: Any,
    wanted: Wanted,
    work: Callable[[Batch], Any],
    ablation: Ablation,
    batches: list[Sequence[Case]],
) -> Iterator[Any]:
    def task(cases: Sequence[Case]) -> Any:
        return work(Batch(loaded(wanted), cases, ablation))

    early, turn = {}, 0
    for number, done in spread(client, task, enumerate(batches)):
        early[number] = done
        while turn in early:
            yield early.pop(turn)
            turn += 1
