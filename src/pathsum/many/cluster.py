"""Chunks of work on a Dask cluster. The scheduler sends a lost worker's chunks to another."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any, TypeVar

from pathsum.errors import PathsumError, need_extra

_SECONDS_TO_CONNECT = 10
_WAITING_PER_THREAD = 2

Work = TypeVar("Work")
Done = TypeVar("Done")


@contextmanager
def connected(client: Any) -> Iterator[Any]:
    """A client for a scheduler's address, closed afterwards. A client or None passes through."""
    if not isinstance(client, str):
        yield client
        return
    distributed = need_extra("distributed", "cluster", "Running on a cluster")
    try:
        made = distributed.Client(client, timeout=_SECONDS_TO_CONNECT, set_as_default=False)
    except (OSError, ValueError) as error:
        raise PathsumError(
            f"No Dask scheduler answered at {client} ({error}). Start one with `dask scheduler`."
        ) from None
    with made:
        yield made


def spread(
    client: Any, function: Callable[[Work], Done], chunks: Iterable[tuple[int, Work]]
) -> Iterator[tuple[int, Done]]:
    """Each chunk's number and result, as they finish. Only a few are ever waiting."""
    distributed = need_extra("distributed", "cluster", "Running on a cluster")
    waiting, chunks = dict[Any, int](), iter(chunks)
    finished = distributed.as_completed(loop=client.loop)
    try:
        while True:
            room = _WAITING_PER_THREAD * max(1, sum(client.nthreads().values())) - len(waiting)
            for number, work in islice(chunks, max(room, 0)):
                future = client.submit(function, work, pure=False)
                waiting[future] = number
                finished.add(future)
            if not waiting:
                return
            future = next(finished)
            yield waiting.pop(future), future.result()
    except (distributed.KilledWorker, distributed.CancelledError, OSError) as error:
        raise PathsumError(
            f"The cluster failed ({type(error).__name__}). Check that its scheduler is up and its "
            "workers have memory for the model, then run the same command again."
        ) from None
