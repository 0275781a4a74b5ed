"""`h5pack.convert`, and the conversion that the command line shares with it."""

from __future__ import annotations

import os
import time
from dataclasses import replace
from typing import Any

from h5pack.errors import Note
from h5pack.ingest.destination import Destination, OutputExists, open_destination
from h5pack.ingest.options import Options, Path, Sources
from h5pack.ingest.parts import part_of, with_common_rules
from h5pack.ingest.plan import Plan
from h5pack.ingest.planning import make_plan
from h5pack.ingest.storing import Storing
from h5pack.ingest.summary import Observer, summarize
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
    if options.dry_run:
        options = _allowing_existing(options, observer)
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
            plan, passed_over = make_plan(options, destination)
            observer.note(*plan.notes)
            if options.part is not None:
                plan = part_of(with_common_rules(plan), *options.part)
            if options.dry_run:
                from h5pack.ingest.dry_run import dry_run

                return dry_run(plan, scheduler, observer) | {"files_passed_over": passed_over}
            manifest = _write(plan, destination, scheduler, observer)
            old = plan.update.onto and plan.update.onto.manifest
            facts = {"rows_added": manifest.rows - (old.rows if old else 0), "files_passed_over": passed_over}
        nbytes = os.path.getsize(destination.path)
    facts |= {"files": len(plan.listing), "source_bytes": plan.total_bytes, "bytes": nbytes}
    return summarize(options.output, manifest, observer, **facts, seconds=time.monotonic() - began)


def _allowing_existing(options: Options, observer: Observer) -> Options:
    """A dry run writes nothing, so it may go ahead where a real one would need ``--overwrite``."""
    if not (options.overwrite or options.append or options.sync):
        try:
            with open_destination(options):
                pass
        except OutputExists as refusal:
            observer.note(Note("exists", f"a real run would be refused: {refusal}", warning=False))
            return replace(options, overwrite=True)
    return options


def _write(plan: Plan, destination: Destination, scheduler: Scheduler, observer: Observer) -> Manifest:
    onto = plan.update.onto
    if onto and onto.manifest and not len(plan.listing):
        observer.note(Note("nothing", "nothing is new: the store has all of these sources", warning=False))
        destination.sweep()
        destination.touch()
        return onto.manifest
    if plan.options.scheduler is None:
        return Storing(plan, destination, scheduler, observer).write()
    from h5pack.ingest.cluster import write_on_cluster

    return write_on_cluster(plan, destination, scheduler, observer)
