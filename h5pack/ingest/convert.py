"""`h5pack.convert`, and the conversion that the command line shares with it."""

from __future__ import annotations

import os
import time
from typing import Any

from h5pack.errors import Note
from h5pack.ingest.destination import Destination, open_destination
from h5pack.ingest.options import Options, Path, Sources
from h5pack.ingest.plan import Plan, make_plan
from h5pack.ingest.summary import Observer, summarize
from h5pack.ingest.write import write_plan
from h5pack.scheduler import Scheduler
from h5pack.signals import relaying_signals
from h5pack.storage.format import Manifest


def convert(sources: Sources, output: Path, **flags: Any) -> dict[str, Any]:
    """Convert files, folders, globs, URLs or open stores into a store, and return the summary of ``--json``.

    Keywords are the flags of ``h5pack convert``, with ``_`` for ``-``. A flag that may be repeated takes a
    list or, for NAME=VALUE, a dict: ``field={"y": "label"}``. ``--no-checksum`` is ``checksum=False``,
    and ``transform`` may be the function itself. Warnings are issued as `H5packWarning`.
    """
    return run_conversion(Options.parse(sources, output, flags), Observer())


def run_conversion(options: Options, observer: Observer) -> dict[str, Any]:
    began = time.monotonic()
    with (
        relaying_signals(),
        Scheduler(options.workers, options.memory) as scheduler,
        open_destination(options) as destination,
    ):
        if options.sync and destination.store:
            from h5pack.ingest.sync import Sync

            sync = Sync(options, destination, observer)
            manifest, plan = sync.write(scheduler), sync.plan
            facts = sync.facts(manifest)
        else:
            plan = _plan(options, destination, observer)
            if options.dry_run:
                from h5pack.ingest.dry_run import dry_run

                return dry_run(plan, scheduler, observer)
            manifest, appended = _write(plan, destination, scheduler, observer), destination.appended
            old_rows = appended.manifest.rows if appended and appended.manifest else 0
            facts = {"rows_added": manifest.rows - old_rows, "files_passed_over": plan.passed_over}
        nbytes = os.path.getsize(destination.path)
    facts |= {"files": len(plan.listing), "source_bytes": plan.total_bytes, "bytes": nbytes}
    return summarize(options.output, manifest, observer, **facts, seconds=time.monotonic() - began)


def _plan(options: Options, destination: Destination, observer: Observer) -> Plan:
    plan = make_plan(options, destination)
    for note in plan.notes:
        observer.note(note)
    if options.part is None:
        return plan
    from h5pack.ingest.parts import part_of, with_common_rules

    return part_of(with_common_rules(plan), *options.part)


def _write(plan: Plan, destination: Destination, scheduler: Scheduler, observer: Observer) -> Manifest:
    appended = destination.appended
    if appended and appended.manifest and not len(plan.listing):
        observer.note(Note("nothing", "nothing is new: the store has all of these sources", warning=False))
        destination.sweep()
        destination.touch()
        return appended.manifest
    if plan.options.scheduler is None:
        return write_plan(plan, destination, scheduler, observer, appended)
    from h5pack.ingest.cluster import write_on_cluster

    return write_on_cluster(plan, destination, scheduler, observer)
