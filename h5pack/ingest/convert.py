"""`h5pack.convert`, and the conversion that the command line shares with it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from h5pack.errors import Note
from h5pack.ingest.destination import OutputExists, open_destination
from h5pack.ingest.options import Options, Path, Sources
from h5pack.ingest.parts import part_of, with_common_rules
from h5pack.ingest.plan import Plan
from h5pack.ingest.planning import make_plan
from h5pack.ingest.storing import Storing
from h5pack.ingest.summary import Observer
from h5pack.ingest.work import Work, working
from h5pack.storage.format import Manifest


def convert(sources: Sources, output: Path, **flags: Any) -> dict[str, Any]:
    """Convert files, folders, globs, URLs or open stores into a store, and return the summary of ``--json``.

    Keywords are the flags of ``h5pack convert``, with ``_`` for ``-``. A flag that may be repeated takes a
    list or, for NAME=VALUE, a dict: ``field={"y": "label"}``. ``--no-checksum`` is ``checksum=False``,
    and ``transform`` may be the function itself. Warnings are issued as `H5packWarning`.
    """
    return run_conversion(Options.parse(sources, output, flags), Observer())


def run_conversion(options: Options, observer: Observer) -> dict[str, Any]:
    if options.dry_run:
        options = _allowing_existing(options, observer)
    with working(options, observer) as work:
        if options.sync and work.destination.store:
            from h5pack.ingest.sync import Sync

            sync = Sync(work)
            manifest, plan = sync.write(), sync.plan
            facts = sync.facts(manifest)
        else:
            plan, passed_over = make_plan(options, work.destination)
            observer.note(*plan.notes)
            if options.part is not None:
                plan = part_of(with_common_rules(plan), *options.part)
            if options.dry_run:
                from h5pack.ingest.dry_run import dry_run

                return dry_run(plan, work.scheduler, observer) | {"files_passed_over": passed_over}
            manifest = _write(plan, work)
            old = plan.update.onto and plan.update.onto.manifest
            facts = {"rows_added": manifest.rows - (old.rows if old else 0), "files_passed_over": passed_over}
    return work.summary(manifest, **facts, files=len(plan.listing), source_bytes=plan.total_bytes)


def _allowing_existing(options: Options, observer: Observer) -> Options:
    """The options of a dry run, with ``--overwrite`` and a note if the output is in a real run's way."""
    if not (options.overwrite or options.append or options.sync):
        try:
            with open_destination(options):
                pass
        except OutputExists as refusal:
            observer.note(Note("exists", f"a real run would be refused: {refusal}", warning=False))
            return replace(options, overwrite=True)
    return options


def _write(plan: Plan, work: Work) -> Manifest:
    onto = plan.update.onto
    if onto and onto.manifest and not len(plan.listing):
        text = "nothing is new: the store has all of these sources"
        work.observer.note(Note("nothing", text, warning=False))
        work.destination.leave_unchanged()
        return onto.manifest
    if plan.options.scheduler is None:
        return Storing(plan, work).write()
    from h5pack.ingest.cluster import write_on_cluster

    return write_on_cluster(plan, work)
