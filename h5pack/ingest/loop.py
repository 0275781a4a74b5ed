"""The conversion loop: a plan's rows, in order, to a sink.

Storing, ``--dry-run``, ``verify --sources``, `attach` and reading a table of labels differ only in the sink.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace

from h5pack.errors import DataError, Note
from h5pack.ingest.joins.attach import Attachments
from h5pack.ingest.plan import Plan, Widened
from h5pack.ingest.rows import Result, Rows, Start
from h5pack.ingest.stages.constants import Constants
from h5pack.ingest.stages.joining import Joining
from h5pack.ingest.stages.limit import Limit
from h5pack.ingest.stages.named_files import with_named_files
from h5pack.ingest.stages.progress import Progress, numbered
from h5pack.ingest.stages.types import Types
from h5pack.ingest.summary import Observer
from h5pack.ingest.tasks import Tasks
from h5pack.scheduler import Scheduler

_BEGINNING = Start()


class Sink:
    """What takes the rows."""

    #: Set by a sink that wants no more.
    full = False

    def take(self, result: Result) -> None:
        """Take rows that have the result's schema. An error, under skip-file, takes back its file's rows."""
        raise NotImplementedError

    def restart(self, plan: Plan) -> None:
        """Forget all that was taken: it comes again, with the wider types of this plan."""
        raise NotImplementedError


def read_rows(
    plan: Plan, sink: Sink, scheduler: Scheduler, observer: Observer, start: Start = _BEGINNING
) -> None:
    """Give the sink the plan's rows. If a late value needs wider types, start again with those."""
    while True:
        about_columns: dict[str, Note] = {}  # a later value may change a column's type, and make these untrue
        try:
            with closing(_read_once(plan, scheduler, start)) as results:
                for result in results:
                    for note in result.notes:
                        if note.topic.startswith("column "):
                            about_columns.setdefault(note.topic, note)
                        else:
                            observer.note(note)
                    if result.error is not None and plan.options.on_error != "skip-file":
                        raise result.error
                    sink.take(result)
                    del result  # it may be as large as memory, and the next is about to be read
                    if sink.full:
                        break
        except Widened as widened:
            plan, start = widened.plan.for_restart(), _BEGINNING
            sink.restart(plan)
        else:
            observer.note(*about_columns.values())
            return


def _read_once(plan: Plan, scheduler: Scheduler, start: Start) -> Generator[Result]:
    """One pass over the sources. Tasks make fields of them side by side; the stages here work in order."""
    tasks = Tasks(plan, scheduler, start)
    progress, constants, types = Progress(plan, start), Constants(plan), Types(plan)
    limit = Limit(plan, start)
    attached = Attachments(plan, lambda own: Tasks(own, scheduler, _BEGINNING).results(), start)
    joining = Joining(plan, attached, tasks)
    again: deque[Result] = deque()  # the files of a bundle that was refused, each by itself
    results = with_named_files(numbered(tasks.results(limit.is_near), start.position), plan, scheduler)
    with closing(attached), closing(results):
        while not limit.reached and (result := again.popleft() if again else next(results, None)):
            first_file = progress.files
            result = types.learn(progress.begin(result), tasks.rules)
            if result.error is None and not types.outgrown:
                try:
                    result = types.fit(constants.check(joining.join(result, first_file)))
                    joining.count(result)
                except DataError as error:
                    if result.bundled and not plan.joins.attached:  # find which of its files is at fault
                        again.extend(numbered(tasks.one_by_one(first_file, first_file + result.files)))
                        continue
                    result = replace(result, rows=Rows(), error=error)
            result = progress.count(result)
            if types.widened:
                types.look_further(result)
            else:
                yield limit.cut(result, first_file)
            del result
        if types.widened:
            raise Widened(types.wider_plan())
        yield types.describe(progress.count(joining.finish(cut_short=limit.reached)))
