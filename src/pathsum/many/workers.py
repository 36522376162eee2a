"""What a cluster's workers do: each loads the model once, and runs the work that it is sent.

A name or a folder can come to mean other weights. So all work says which model it is for, and a
worker checks that.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from pathsum.errors import PathsumError
from pathsum.many import cluster
from pathsum.many.batches import BatchWork, Done, Spread
from pathsum.model import loading
from pathsum.model.cases import Case
from pathsum.model.comparing import against
from pathsum.model.fingerprint import Fingerprint, fingerprint
from pathsum.model.loading import Loaded
from pathsum.model.torch_settings import shielded

Origin = tuple[str, str | None, str, str]  # name, revision, device, dtype


class ModelId(NamedTuple):
    """A model to load, and how to know it: by its fingerprint, or a revision by its commit."""

    origin: Origin
    fingerprint: Fingerprint | None = None
    commit: str | None = None
    other: "ModelId | None" = None  # the contrast model

    @classmethod
    def of_other(cls, model: Loaded) -> "ModelId | None":
        if model.other is None:
            return None
        in_memory = model.other.name, None, "", ""
        return cls(model.other.origin or in_memory, fingerprint(model.other))

    @property
    def revision(self) -> str:
        return self.origin[1] or ""


_LOADING = threading.Lock()
_held: dict[ModelId, Loaded] = {}


def loaded(wanted: ModelId) -> Loaded:
    with _LOADING:  # A worker's threads share one copy.
        try:
            if wanted in _held:
                _held[wanted].check_files()
        except PathsumError:
            _held.clear()  # Loading it again shows whether the files hold the wanted model now.
        if wanted not in _held:
            _held.clear()
            model = _checked(loading.load(*wanted.origin), wanted)
            if other := wanted.other:
                model = against(model, "@".join(filter(None, other.origin[:2])))
                _checked(model.both[1], other)
            _held[wanted] = model
        return _held[wanted]


def _checked(model: Loaded, wanted: ModelId) -> Loaded:
    if wanted.commit not in (None, model.revision):
        raise PathsumError(
            f"Revision {wanted.revision} of {model.name} was commit {wanted.commit} when the run "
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


@shielded
def on_model(wanted: ModelId, work: Callable[[Loaded, Any], Done], given: Any) -> Done:
    return work(loaded(wanted), given)


@contextmanager
def spreading(model: Loaded, client: Any) -> Iterator[Spread | None]:
    if client is None:
        yield None
        return
    if model.origin is None or model.both[-1].origin is None:
        raise PathsumError("A cluster needs a model that was loaded by name or folder.")
    wanted = ModelId(model.origin, fingerprint(model), other=ModelId.of_other(model))
    with cluster.connected(client) as connection:
        yield partial(_in_order, connection, wanted)


def _in_order(
    client: Any, wanted: ModelId, work: BatchWork[Done], batches: list[Sequence[Case]]
) -> Iterator[Done]:
    tasks = (partial(on_model, wanted, work, cases) for cases in batches)
    early, turn = {}, 0
    for number, done in cluster.spread(client, enumerate(tasks)):
        early[number] = done
        while turn in early:
            yield early.pop(turn)
            turn += 1
