"""``--scheduler``: the parts of a plan on a Dask cluster with shared storage, then a merge."""

from __future__ import annotations

import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from h5pack.errors import H5packError, Note, UsageError, add_note
from h5pack.ingest.merge import common_rules, merge_stores, read_part, rules_of
from h5pack.ingest.parts import part_of, plan_digest, with_common_rules
from h5pack.ingest.plan import Plan
from h5pack.ingest.resume import Stale, check_checkpoint
from h5pack.ingest.storing import Storing
from h5pack.ingest.summary import Collector, Observer
from h5pack.ingest.work import Work, working
from h5pack.processes import Process, Unsendable
from h5pack.sending import pickle_with_code
from h5pack.storage.existing import inspect
from h5pack.storage.format import Manifest
from h5pack.units import count

# Enough that the last parts leave few threads idle, and that a lost one is little work.
_PARTS_PER_THREAD = 4
_WAIT_SECONDS = 60


def write_on_cluster(plan: Plan, work: Work) -> Manifest:
    """Convert the plan's parts on the cluster, into a folder beside the output, and merge them."""
    options, observer, folder = plan.options, work.observer, f"{work.destination.path}.parts"
    if plan.transform:
        plan.transform.check_sendable()
    plan = with_common_rules(plan)
    if not options.resume:
        shutil.rmtree(folder, ignore_errors=True)
    with _connect(str(options.scheduler)) as client:
        os.makedirs(folder, exist_ok=True)
        total = _count_parts(folder, len(plan.unit_starts) - 1, sum(client.nthreads().values()))
        digest = plan_digest(plan)
        parts = {
            f"{folder}/{index}-of-{total}.h5": part_of(plan, index, total, digest) for index in range(total)
        }
        pending = [path for path, part in parts.items() if not _is_finished(part, path)]
        if len(pending) < total:
            text = f"resuming: kept {count(total - len(pending), 'finished part')}"
            observer.note(Note("resume", text, warning=False))
        try:
            resume = True  # from a lost worker's checkpoint too
            while pending:
                _run_parts(client, parts, pending, resume, observer)
                pending, resume = _outgrown(parts), False
        except BaseException as error:
            if os.listdir(folder):
                add_note(error, f"Finished parts are kept in {folder}: --resume uses them.")
            else:
                os.rmdir(folder)
            raise
    finished = [read_part(path, "/") for path in parts]
    manifest = merge_stores(finished, "/", plan.blank.tuning, work)
    shutil.rmtree(folder)
    return manifest


def _count_parts(folder: str, units: int, threads: int) -> int:
    """How many parts to make: as many as an earlier run began there, or else a few for each thread."""
    earlier = [int(match[1]) for name in os.listdir(folder) if (match := re.match(r"\d+-of-(\d+)\.h5", name))]
    return max(earlier, default=min(units, _PARTS_PER_THREAD * threads))


@contextmanager
def _connect(address: str) -> Iterator[Any]:
    try:
        from distributed import Client
    except ImportError:
        raise UsageError(
            "--scheduler needs the package distributed, which h5pack's extra `dask` installs"
        ) from None
    logging.getLogger("distributed").setLevel(logging.ERROR)
    try:
        client = Client(address, set_as_default=False)
    except Exception as error:  # OSError, or whatever its transport raises for want of settings
        raise H5packError(f"--scheduler: no Dask scheduler answers at {address} ({error})") from None
    with client:
        try:
            client.wait_for_workers(1, timeout=_WAIT_SECONDS)
        except TimeoutError:
            raise H5packError(f"--scheduler: no worker joined {address} within {_WAIT_SECONDS} s") from None
        yield client


def _is_finished(part: Plan, path: str) -> bool:
    try:
        return os.path.exists(path) and check_checkpoint(part, inspect(path, "/", with_ledger=True)) is None
    except (Stale, H5packError):
        return False


def _run_parts(
    client: Any, parts: dict[str, Plan], pending: list[str], resume: bool, observer: Observer
) -> None:
    """Have Dask convert the pending parts. Of several errors, the first in the sources' order is raised."""
    from distributed import KilledWorker, as_completed

    futures = {}
    for order, path in enumerate(pending):
        # One worker by default, as Dask gives each task one core.
        options = replace(parts[path].options, workers=parts[path].options.workers or 1, resume=resume)
        options = replace(
            options, output=path, overwrite=True, to_group=None, scheduler=None, shuffle=False, seed=None
        )
        task = pickle_with_code(partial(_convert_part, replace(parts[path], options=options)))
        if task is None:
            raise UsageError("the transform cannot be sent to other machines; name it as FILE:FUNC")
        futures[client.submit(_run_part, task, os.getcwd(), pure=False, priority=-order)] = path
    total = sum(part.total_bytes for part in parts.values())
    done = total - sum(parts[path].total_bytes for path in pending)
    outcomes: dict[str, list[Note] | BaseException] = {}
    waiting = pending[::-1]
    for future in as_completed(futures, loop=client.loop):
        try:
            outcomes[futures[future]] = future.result()
        except KilledWorker:
            raise H5packError(
                "a part killed every Dask worker that took it; give the workers more memory"
            ) from None
        done += parts[futures[future]].total_bytes
        observer.progress("converting", done, total)
        while waiting and waiting[-1] in outcomes:
            outcome = outcomes[waiting.pop()]
            if isinstance(outcome, BaseException):
                raise outcome
            observer.note(*outcome)


def _run_part(task: bytes, folder: str) -> list[Note] | BaseException:
    """Runs on a Dask worker, and returns the part's warnings or its error.

    That worker's threads share one working folder and one GIL, so the part gets a process of its own.
    """
    if not os.path.isdir(folder):
        return H5packError(f"a Dask worker cannot see {folder}; all machines need the same shared storage")
    with closing(Process(task, folder)) as process:
        try:
            warnings: list[Note] = process()
        except Unsendable as error:
            return H5packError(f"a Dask worker cannot load the conversion: {error}")
        except H5packError as error:
            vars(error).pop("__notes__", None)
            return error
    return warnings


def _convert_part(plan: Plan) -> list[Note]:
    with working(plan.options, observer := Collector()) as work:
        Storing(plan, work).write()
    return [note for note in observer.notes.values() if note.warning and note.topic != "resume"]


def _outgrown(parts: dict[str, Plan]) -> list[str]:
    """The parts that must be converted again because another needed wider rules. Their plans get those."""
    manifests = {path: inspect(path, "/").manifest or Manifest() for path in parts}
    wider = common_rules(manifests.values())
    again = [
        path for path in parts if wider and (own := rules_of(manifests[path])) and own.outgrown_by(wider)
    ]
    parts |= {path: replace(parts[path], rules=wider) for path in again}
    return again
