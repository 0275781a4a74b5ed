"""Where rows go: a transaction on the output, by way of sorted runs when they are to be shuffled."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from h5pack.errors import StoreError, UsageError
from h5pack.files import remote
from h5pack.ingest.destination import Destination
from h5pack.ingest.observer import Observer
from h5pack.ingest.options import Options
from h5pack.parallel import Workers
from h5pack.storage.chunking import Tuning
from h5pack.storage.existing import Existing, read_existing
from h5pack.storage.format import Manifest
from h5pack.storage.write.output import Output
from h5pack.storage.write.writer import StoreWriter


@contextmanager
def open_destination(options: Options) -> Iterator[Destination]:
    """A remote output is built in the working folder, where it can be resumed, and uploaded whole."""
    path, is_remote = options.output, remote.is_url(options.output)
    if is_remote:
        if options.append or options.to_group:
            raise UsageError("a remote output is uploaded whole, so it takes neither --append nor --to-group")
        if not options.overwrite and remote.exists(path):
            raise StoreError(f"{remote.redact(path)} exists; --overwrite replaces it")
        path = f".{os.path.basename(remote.redact(path))}.upload"
    overwrite = options.overwrite or is_remote
    with Destination(path, options.to_group, overwrite=overwrite, append=options.append) as destination:
        try:
            yield destination
        except OSError as error:
            failure = StoreError(f"{error.filename or path}: {error.strerror or error}")
            vars(failure).update(vars(error))  # its notes
            raise failure from error
        if is_remote:
            try:
                remote.upload(destination.path, options.output)
            except Exception as error:
                raise StoreError(f"{error}; the finished store is at {destination.path}") from None
            os.unlink(destination.path)


class Sink:
    """Unless `finish` is reached, closing leaves the output as it was, and the last checkpoint if any."""

    def __init__(
        self, destination: Destination, options: Options, workers: Workers, observer: Observer
    ) -> None:
        self._destination = destination
        self._seed = (options.seed or 0) if options.shuffle else None
        self._workers = workers
        self._observer = observer
        self._output = destination.open_scratch() if options.shuffle else destination.open()
        #: Whether there is a checkpoint that is worth more than the space it takes.
        self.keeps = False

    def start(self, manifest: Manifest) -> StoreWriter:
        self.keeps = False
        self._output.start()
        if self._seed is not None:
            manifest = replace(manifest, tuning=Tuning(access="sequential", checksum=False))
        return self.reopen(manifest)

    def find_checkpoint(self) -> Existing | None:
        saved = find_checkpoint(self._output)
        self.keeps = saved is not None
        return saved

    def reopen(self, manifest: Manifest) -> StoreWriter:
        if self._seed is None:
            return StoreWriter(self._output, manifest, self._workers)
        from h5pack.ingest.shuffle import RunWriter

        return RunWriter(self._output, manifest, self._workers, self._seed)

    def finish(self, writer: StoreWriter, tuning: Tuning, *, resumed: bool = False) -> Manifest:
        """``resumed`` says that every row was there already when this run began."""
        if self._seed is None:
            writer.commit()
        else:
            from h5pack.ingest.shuffle import Interleaver

            writer.manifest.cursor = None
            writer.checkpoint()
            self._output.close()
            self.keeps = True
            output = self._destination.open()
            with ExitStack() as stack:
                stack.callback(output.close)
                saved = find_checkpoint(output) if resumed else None
                runs = Interleaver(
                    f"{self._destination.path}.runs", self._seed, self._workers, self._observer
                )
                writer = runs.write(output, tuning, saved)
        self.keeps = False
        self._destination.sweep()
        return writer.manifest

    def close(self) -> None:
        if self.keeps:
            self._output.close()
        else:
            self._output.discard()


def find_checkpoint(output: Output) -> Existing | None:
    try:
        return read_existing(output.group, output.path, with_ledger=True) if output.resume() else None
    except StoreError:
        return None
