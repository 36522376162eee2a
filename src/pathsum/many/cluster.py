"""Chunks of work on a Dask cluster. The scheduler sends a lost worker's chunks to another."""

import hashlib
import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from pathsum.errors import PathsumError, need_extra

_SECONDS_TO_CONNECT = 10
_WAITING_PER_THREAD = 2
_SAME_EVERYWHERE = "Install the same pathsum everywhere, and start the workers again."


def _version() -> str:
    """A hash of the code, as two clones of one version may differ."""
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for name in sorted(file.relative_to(package).as_posix() for file in package.rglob("[!.]*.py")):
        digest.update((package / name).read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()[:8]


VERSION = _version()


@contextmanager
def connected(client: Any) -> Iterator[Any]:
    """A client for a cluster or an address, closed afterwards. A client or None passes through."""
    if client is None or hasattr(client, "submit"):
        yield client
        return
    client = getattr(client, "scheduler_address", client)  # A cluster knows its own.
    if not isinstance(client, str):
        raise PathsumError(
            f"The client is a {type(client).__name__}. Give a Dask client, a cluster such as "
            "LocalCluster, or a scheduler's address."
        )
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
    client: Any, chunks: Iterable[tuple[int, Callable[[], Any]]]
) -> Iterator[tuple[int, Any]]:
    """Each chunk's number and result, as they finish. Only a few are ever waiting."""
    distributed = need_extra("distributed", "cluster", "Running on a cluster")
    dumps = need_extra("cloudpickle", "cluster", "Running on a cluster").dumps
    waiting, chunks = dict[Any, int](), iter(chunks)
    finished = distributed.as_completed(loop=client.loop)
    try:
        while True:
            room = _WAITING_PER_THREAD * max(1, sum(client.nthreads().values())) - len(waiting)
            for number, work in islice(chunks, max(room, 0)):
                # As bytes, so that only a worker imports pathsum, and may report that it cannot.
                parcel = dumps(partial(_do_if_same_pathsum, VERSION, dumps(work)))
                future = client.submit(lambda parcel: pickle.loads(parcel)(), parcel, pure=False)
                waiting[future] = number
                finished.add(future)
            if not waiting:
                return
            future = next(finished)
            yield waiting.pop(future), future.result()
    except ImportError as error:
        raise PathsumError(f"A worker cannot import {error.name}. {_SAME_EVERYWHERE}") from None
    except (distributed.KilledWorker, distributed.CancelledError, OSError) as error:
        raise PathsumError(
            f"The cluster failed ({type(error).__name__}). Check that its scheduler is up and its "
            "workers have memory for the model, then run the same command again."
        ) from None


def _do_if_same_pathsum(version: str, work: bytes) -> Any:
    """A worker can outlive an upgrade, and then may not even unpickle the work."""
    if version != VERSION:
        raise PathsumError(
            f"A worker has another pathsum: its code's hash is {VERSION}, and this one's is "
            f"{version}. {_SAME_EVERYWHERE}"
        )
    return pickle.loads(work)()
