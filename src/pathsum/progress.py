"""Progress on standard error for work that turns out to be long, and a way to stop it."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from threading import Event
from typing import TypeVar

from tqdm import tqdm

Tracked = TypeVar("Tracked")

_unwanted: ContextVar[Event | None] = ContextVar("unwanted", default=None)


class Abandoned(Exception):
    """Nobody waits for this work any more."""


@contextmanager
def until(unwanted: Event) -> Iterator[None]:
    """Once another thread sets the event, the next item that this one tracks raises Abandoned."""
    before = _unwanted.set(unwanted)
    try:
        yield
    finally:
        _unwanted.reset(before)


def announce(job: str, seconds: float) -> None:
    """Say before it starts that a job will take minutes."""
    if seconds >= 60 and not os.environ.get("TQDM_DISABLE"):
        print(f"{job} will take about {seconds / 60:,.0f} min (estimated).", file=sys.stderr)


def track(
    items: Iterable[Tracked], description: str, total: int | None = None
) -> Iterator[Tracked]:
    """The items, with a bar once they have taken two seconds. TQDM_DISABLE=1 hides it."""
    # A log file keeps every refresh, so it gets few of them.
    interval = 0.2 if sys.stderr.isatty() else 5.0
    with tqdm(items, description, total, leave=False, delay=2, mininterval=interval) as bar:
        for item in bar:
            if (unwanted := _unwanted.get()) and unwanted.is_set():
                raise Abandoned
            yield item
