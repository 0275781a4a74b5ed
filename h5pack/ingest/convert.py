"""`h5pack.convert`, and the run that the command line shares with it."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable
from contextlib import closing
from typing import Any

from h5pack.errors import Note
from h5pack.ingest.destination import Destination
from h5pack.ingest.observer import Observer
from h5pack.ingest.options import Options, Path
from h5pack.ingest.parts import share_of, with_common_rules
from h5pack.ingest.pipeline import run_pipeline
from h5pack.ingest.plan import Plan
from h5pack.ingest.planning import make_plan
from h5pack.ingest.sink import Sink, open_destination
from h5pack.ingest.summary import summarize
from h5pack.parallel import Workers
from h5pack.signals import relaying_signals
from h5pack.storage.format import Manifest


def convert(sources: Path | Iterable[Path], output: Path, **flags: Any) -> dict[str, Any]:
    """Convert files, folders, globs or URLs into a store, and return the summary that ``--json`` prints.

    Keywords are the flags of ``h5pack convert``, with ``_`` for ``-``. A flag that may be repeated takes a
    list or, for NAME=VALUE, a dict: ``field={"y": "label"}``. ``--no-checksum`` is ``checksum=False``,
    and ``transform`` may be the function itself. Doubtful guesses are issued as `H5packWarning`.
    """
    return run_conversion(Options.parse(sources, output, flags), Observer())


def run_conversion(options: Options, observer: Observer) -> dict[str, Any]:
    began = time.monotonic()
    with relaying_signals(), Workers(options.workers, options.memory) as workers:
        if options.dry_run:
            from h5pack.ingest.dry_run import dry_run

            return dry_run(options, workers, observer)
        with open_destination(options) as destination:
            appended = destination.appended
            plan = make_plan(options, appended)
            for note in plan.notes:
                observer.note(note)
            if options.part is not None:
                plan = share_of(with_common_rules(plan), *options.part)
            manifest = _write(plan, destination, workers, observer)
            nbytes = os.path.getsize(destination.path)
    return summarize(
        options.output,
        manifest,
        observer,
        rows_added=manifest.rows - (appended.manifest.rows if appended and appended.manifest else 0),
        files=len(plan.listing),
        files_passed_over=plan.passed_over,
        source_bytes=plan.total_bytes,
        bytes=nbytes,
        seconds=time.monotonic() - began,
    )


def _write(plan: Plan, destination: Destination, workers: Workers, observer: Observer) -> Manifest:
    appended = destination.appended
    if appended and appended.manifest and not len(plan.listing):
        observer.note(Note("nothing", "nothing is new: the store has all of these sources", warning=False))
        destination.sweep()
        return appended.manifest
    with closing(Sink(destination, plan.options, workers, observer)) as sink:
        if plan.options.scheduler is None:
            return run_pipeline(plan, sink, appended, workers, observer)
        from h5pack.ingest.cluster import run_on_cluster

        return run_on_cluster(plan, sink, f"{destination.path}.parts", workers, observer)
