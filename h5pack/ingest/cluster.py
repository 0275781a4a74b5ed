"""``--scheduler``: the shares of a plan on a Dask cluster with shared storage, then a merge."""

from __future__ import annotations

import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from h5pack.errors import H5packError, Note, UsageError, add_note
from h5pack.formats.rules import Rules
from h5pack.ingest.merge import common_rules, manifest_of, merge_stores
from h5pack.ingest.observer import Observer
from h5pack.ingest.parts import plan_digest, share_of, with_common_rules
from h5pack.ingest.plan import Plan
from h5pack.ingest.resume import Stale, check_checkpoint
from h5pack.ingest.share import run_share
from h5pack.ingest.sink import Sink
from h5pack.parallel import Workers
from h5pack.storage.existing import inspect
from h5pack.storage.format import Manifest
from h5pack.units import count

# Enough that the last shares leave few threads idle, and that a lost one is little work.
_SHARES_A_THREAD = 4
_WAIT_SECONDS = 60


def run_on_cluster(plan: Plan, sink: Sink, folder: str, workers: Workers, observer: Observer) -> Manifest:
    """The shares are kept in ``folder`` until they have been merged."""
    options = plan.options
    plan = with_common_rules(plan)
    if not options.resume:
        shutil.rmtree(folder, ignore_errors=True)
    with _connect(str(options.scheduler)) as client:
        os.makedirs(folder, exist_ok=True)
        earlier = [
            int(match[1]) for name in os.listdir(folder) if (match := re.match(r"\d+-of-(\d+)\.h5", name))
        ]
        total = max(
            earlier,
            default=min(len(plan.unit_starts()) - 1, _SHARES_A_THREAD * sum(client.nthreads().values())),
        )
        digest = plan_digest(plan)
        shares = {
            f"{folder}/{index}-of-{total}.h5": share_of(plan, index, total, digest) for index in range(total)
        }
        pending = [path for path, share in shares.items() if not _is_finished(share, path)]
        if len(pending) < total:
            observer.note(
                Note("resume", f"resuming: kept {count(total - len(pending), 'finished share')}", False)
            )
        try:
            resume = True  # from a lost worker's checkpoint too
            while pending:
                _run_shares(client, shares, pending, resume, observer)
                pending, resume = _outgrown(shares), False
        except BaseException as error:
            if os.listdir(folder):
                add_note(error, f"Finished shares are kept in {folder}: --resume uses them.")
            else:
                os.rmdir(folder)
            raise
    parts = [(path, manifest_of(path, "/")) for path in shares]
    manifest = merge_stores(parts, "/", sink, plan.tuning, workers, observer)
    shutil.rmtree(folder)
    return manifest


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
    except (OSError, ValueError) as error:
        raise H5packError(f"--scheduler: no Dask scheduler answers at {address} ({error})") from None
    with client:
        try:
            client.wait_for_workers(1, timeout=_WAIT_SECONDS)
        except TimeoutError:
            raise H5packError(f"--scheduler: no worker joined {address} within {_WAIT_SECONDS} s") from None
        yield client


def _is_finished(share: Plan, path: str) -> bool:
    try:
        return os.path.exists(path) and check_checkpoint(share, inspect(path, "/", with_ledger=True)) is None
    except (Stale, H5packError):
        return False


def _run_shares(
    client: Any, shares: dict[str, Plan], pending: list[str], resume: bool, observer: Observer
) -> None:
    """Dask runs a lost worker's share again. Of several errors, the first in the sources' order is raised."""
    import cloudpickle
    from distributed import KilledWorker, as_completed

    futures = {}
    for order, path in enumerate(pending):
        # A Dask thread stands for one core.
        options = replace(shares[path].options, workers=shares[path].options.workers or 1, resume=resume)
        options = replace(
            options, output=path, overwrite=True, to_group=None, scheduler=None, shuffle=False, seed=None
        )
        task = cloudpickle.dumps(replace(shares[path], options=options))
        futures[client.submit(run_share, task, os.getcwd(), pure=False, priority=-order)] = path
    total = sum(share.total_bytes for share in shares.values())
    done = total - sum(shares[path].total_bytes for path in pending)
    outcomes: dict[str, list[Note] | BaseException] = {}
    waiting = pending[::-1]
    for future in as_completed(futures, loop=client.loop):
        try:
            outcomes[futures[future]] = future.result()
        except KilledWorker:
            raise H5packError(
                "a share killed every Dask worker that took it; give the workers more memory"
            ) from None
        done += shares[futures[future]].total_bytes
        observer.progress("converting", done, total)
        while waiting and waiting[-1] in outcomes:
            outcome = outcomes[waiting.pop()]
            if isinstance(outcome, BaseException):
                raise outcome
            for note in outcome:
                observer.note(note)


def _outgrown(shares: dict[str, Plan]) -> list[str]:
    """Give the rules that any share came to need to those that lacked them, and list those."""
    manifests = {path: manifest_of(path, "/") for path in shares}
    wider = common_rules(list(manifests.values()))
    again = []
    for path, manifest in manifests.items():
        if wider and manifest.rules and manifest.rows and Rules.from_json(manifest.rules).outgrown_by(wider):
            shares[path] = replace(shares[path], rules=wider)
            again.append(path)
    return again
