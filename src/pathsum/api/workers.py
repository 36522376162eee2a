"""What a cluster's workers do: each loads the model once, and runs the batches that it is sent."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

from pathsum.circuits.experiment import Batch, Spread
from pathsum.circuits.replacements import Ablation
from pathsum.datasets import cluster
from pathsum.errors import PathsumError
from pathsum.linearised.cases import Case
from pathsum.model import loading
from pathsum.model.loading import Loaded

Origin = tuple[str, str | None, str, str]  # name, revision, device, dtype

_LOADING = threading.Lock()
_load = lru_cache(maxsize=1)(loading.load)


def loaded(origin: Origin) -> Loaded:
    with _LOADING:  # A worker's threads share one copy.
        return _load(*origin)


@contextmanager
def spreading(model: Loaded, client: Any) -> Iterator[Spread | None]:
    if client is None:
        yield None
        return
    if model.origin is None:
        raise PathsumError("A cluster needs a model that was loaded by name or folder.")
    with cluster.connected(client) as connection:
        yield partial(_in_order, connection, model.origin)


def _in_order(
    client: Any,
    origin: Origin,
    work: Callable[[Batch], Any],
    ablation: Ablation,
    batches: list[Sequence[Case]],
) -> Iterator[Any]:
    def task(cases: Sequence[Case]) -> Any:
        return work(Batch(loaded(origin), cases, ablation))

    early, turn = {}, 0
    for number, done in cluster.spread(client, task, enumerate(batches)):
        early[number] = done
        while turn in early:
            yield early.pop(turn)
            turn += 1
