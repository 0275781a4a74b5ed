"""What `convert`, `merge` and `attach` all need while they write a store."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from h5pack.ingest.commit import Commit
from h5pack.ingest.destination import Destination, open_destination
from h5pack.ingest.options import Options
from h5pack.ingest.summary import Observer, summarize
from h5pack.scheduler import Scheduler
from h5pack.signals import relaying_signals
from h5pack.storage.format import Manifest


@dataclass
class Work:
    """The locked output of a command, its workers, and who is told how it goes."""

    options: Options
    destination: Destination
    scheduler: Scheduler
    observer: Observer
    began: float
    #: The size of the output, once the work has ended.
    nbytes: int = 0

    def commit(self, *, in_place: bool = False) -> Commit:
        seed = self.options.shuffle_seed
        return Commit(self.destination, self.scheduler, self.observer, in_place=in_place, seed=seed)

    def summary(self, manifest: Manifest, **facts: Any) -> dict[str, Any]:
        facts |= {"bytes": self.nbytes, "seconds": time.perf_counter() - self.began}
        return summarize(self.options.output, manifest, self.observer, **facts)


@contextmanager
def working(options: Options, observer: Observer) -> Iterator[Work]:
    began = time.perf_counter()
    with (
        relaying_signals(),
        Scheduler(options.workers, options.memory) as scheduler,
        open_destination(options) as destination,
    ):
        yield (work := Work(options, destination, scheduler, observer, began))
        if os.path.exists(destination.path):  # a dry run may have none
            work.nbytes = os.path.getsize(destination.path)
