"""A worker's job: from sources, or one table of a large source, to pieces that are ready to write."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby

import numpy as np
from isal import isal_zlib

from h5pack.errors import DataError, Note, quote
from h5pack.files.source import Source
from h5pack.formats.registry import detect_format, read_jobs
from h5pack.formats.table import Table
from h5pack.ingest.fields.stack import cast_fields, join_pieces, loosen, reshape_fields, stack
from h5pack.ingest.fields.transform import call_transform
from h5pack.ingest.joins.samples import capture, key_of
from h5pack.ingest.pieces import Piece, Position
from h5pack.ingest.plan import Plan
from h5pack.ingest.tables import Outgrown, TableReader
from h5pack.schema import Block, Coded, Text
from h5pack.storage.ledger import UNKNOWN, Entry, Role, Segments


class Assembler:
    """Makes pieces under one plan. Bad data comes back as a piece's error, so that it surfaces in order."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.tables = TableReader(plan)
        self._recipe = plan.recipe

    def needs_whole(self, format: str) -> bool:
        """Whether a file's tables must be seen together, and so cannot be spread over the workers."""
        if self.plan.transform or self._recipe.sample_key:
            return True
        return self._recipe.stacks and format != "pickle"

    def convert_table(self, table: Table, path: str) -> Piece:
        try:
            (piece,) = self._convert_tables([table], path)
            return self._finish(piece)
        except DataError as error:
            return Piece(error=error, lines=table.lines, member=table.member)
        except Outgrown as outgrown:
            return Piece(rules=outgrown.rules, lines=table.lines, member=table.member)

    def convert_units(self, units: list[list[Source]]) -> list[Piece]:
        """Whole files. A unit is one file, or the files of one sample."""
        if (joined := self._convert_joined(units)) is not None:
            return joined
        return [piece for unit in units for piece in self._convert_unit(unit)]

    def _convert_unit(self, sources: list[Source], tables: list[Table] | None = None) -> list[Piece]:
        """``tables``, one for each source, are given if they have been parsed already."""
        entries = [entry_of(source) for source in sources]
        pieces: list[Piece] = []
        try:
            for number, source in enumerate(sources):
                try:
                    own, crc32 = self._read(source) if tables is None else ([tables[number]], _crc32(source))
                    entries[number] = entry_of(source, crc32)
                    made = self._convert_file(own, source.path)
                    if self._recipe.sample_key and not any(piece.rows for piece in made):
                        raise DataError("it is empty, so its sample is incomplete")
                    pieces += made
                except DataError as error:
                    raise error.within(source.path) from error.__cause__
            if self._recipe.sample_key:
                pieces = [combine(pieces, stack(join_pieces([piece for piece in pieces if piece.rows])))]
            pieces = [self._finish(piece) for piece in pieces] or [Piece()]
        except DataError as error:
            pieces = [Piece(error=error.within(sources[0].path))]
        except Outgrown as outgrown:
            pieces = [Piece(rules=outgrown.rules)]
        pieces[-1].entries += entries
        pieces[-1].files = len(sources)
        return pieces

    def _read(self, source: Source) -> tuple[list[Table], int]:
        tables: list[Table] = []
        options = self.plan.reading
        with source.open() as stream:
            format = detect_format(source, stream, options)
            try:
                for job in read_jobs(source, stream, format, options, self.tables.rules_for(format)):
                    tables.append(job.run())
            except DataError as error:
                rows = sum(table.rows + len(table.skipped) for table in tables)
                raise error.within(
                    source.path, lines=sum(table.lines for table in tables), rows=rows
                ) from None
            return tables, stream.crc32()

    def _convert_file(self, tables: list[Table], path: str) -> list[Piece]:
        pieces: list[Piece] = []
        for member, own in groupby(tables, lambda table: table.member):
            pieces += self._convert_tables(list(own), path)
            if member is not None:
                pieces[-1].entries.append(member_entry(path, member))
        return pieces

    def _convert_tables(self, tables: list[Table], path: str) -> list[Piece]:
        """The tables of one file, or of one group in it, up to the point where files are stacked."""
        path = member_entry(path, tables[0].member).path if tables[0].member else path
        position, stacks = Position(), self._recipe.stacks
        pieces = self.tables.arrange(tables, path, position)
        filled = [(table, piece) for table, piece in zip(tables, pieces, strict=True) if piece.rows]
        if not filled:
            return pieces
        if self.plan.transform is None:
            for table, piece in filled:
                self._cast(piece, will_stack=stacks and not table.one_row)
            return [combine(pieces, self._stack_objects(filled))] if stacks else pieces

        single = stacks or all(table.one_row for table, _ in filled)
        block = self._stack_objects(filled) if stacks else join_pieces([piece for _, piece in filled])
        piece = combine(pieces, block)
        single = single and piece.rows == 1
        piece.block = call_transform(self.plan.transform, block, path, unwrap=single, wrap=single)
        if piece.skipped and not stacks and piece.rows == sum(own.rows for _, own in filled):
            # The rows are taken to be where they were, so each gap still ends a segment.
            origins = [own.segments.origins(np.arange(own.rows)) for _, own in filled]
            piece.segments = Segments.of_origins(np.concatenate(origins))
        self._cast(piece, will_stack=False)
        return [piece]

    def _cast(self, piece: Piece, *, will_stack: bool) -> None:
        cast_fields(piece, self._recipe, skip_bad_rows=self.plan.reading.skip_bad_rows, will_stack=will_stack)

    def _stack_objects(self, filled: list[tuple[Table, Piece]]) -> Block:
        """One row for each object of a file."""
        rows = []
        for run in _objects(filled):
            table, first = run[0]
            block = join_pieces([piece for _, piece in run])
            block = block if table.one_row else stack(block)
            if self._recipe.layout == "ragged" and not self._recipe.sample_key and len(filled) > len(run):
                block = loosen(block)
            rows.append(replace(first, block=block))
        return join_pieces(rows)

    def _convert_joined(self, units: list[list[Source]]) -> list[Piece] | None:
        """Small text files parsed in one call. None on any doubt: the plain path then words the error."""
        sources = [source for unit in units for source in unit]
        if (parsed := self.tables.parse_joined(sources)) is None:
            return None
        table, counts = parsed
        size = len(units[0])
        even = (counts == counts[0]).all() and all(len(unit) == size for unit in units)
        if self.plan.transform or (self._recipe.stacks and not even):
            tables = iter(self.tables.split(table, counts))
            return [
                piece for unit in units for piece in self._convert_unit(unit, [next(tables) for _ in unit])
            ]
        entries = [entry_of(source, _crc32(source)) for source in sources]
        try:
            (piece,) = self.tables.arrange([table], sources[0].path, Position())
            piece.paths, piece.line_numbers = [source.path for source in sources], None
            cast_fields(piece, self._recipe, skip_bad_rows=False, will_stack=self._recipe.stacks)
            starts = np.cumsum(counts) - counts
            if self._recipe.stacks:
                piece.block = stack(piece.block, len(sources))
                piece.block = stack(piece.block, len(units)) if self._recipe.sample_key else piece.block
                starts = np.arange(len(units))
            piece.segments = Segments(np.column_stack([starts, np.arange(len(starts)) * size, starts * 0]))
            piece = self._finish(piece)
        except DataError:
            return None
        except Outgrown as outgrown:
            piece = Piece(rules=outgrown.rules)
        piece.entries, piece.files = entries, len(sources)
        return [piece]

    def _finish(self, piece: Piece) -> Piece:
        if not piece.rows:
            return piece
        if self._recipe.layout == "ragged":
            piece.block = loosen(piece.block)
        self._add_path_fields(piece)
        reshape_fields(piece, self._recipe)
        return piece

    def _add_path_fields(self, piece: Piece) -> None:
        recipe, labels = self._recipe, self.plan.labels
        if not (recipe.sample_key or recipe.path_field or labels):
            return
        starts, numbers, _ = piece.segments.table.T
        paths = [piece.paths[number] for number in numbers.tolist()]
        added: list[Block] = [
            {name: Coded.of(capture(pattern, path, "--path-field") for path in paths)}
            for name, pattern in recipe.path_field
        ]
        if recipe.sample_key or labels:
            files = [path.removesuffix(f":{piece.member}") if piece.member else path for path in paths]
            keys = [key_of(path, recipe.sample_key) for path in files]
            if recipe.sample_key:
                added.append({"key": Text.of(keys)})
            if labels:
                added.append(labels.of(keys))
        extra = Piece(paths=piece.paths)
        for name, values in (item for block in added for item in block.items()):
            if name in piece.block or name in extra.block:
                raise DataError(f"two fields are called {quote(name)}; rename the source's with --field")
            extra.block[name] = values
        cast_fields(extra, recipe, skip_bad_rows=False)
        rows = np.repeat(np.arange(len(starts)), np.diff(starts, append=piece.rows))
        piece.block.update({name: values[rows] for name, values in extra.block.items()})


def _objects(filled: list[tuple[Table, Piece]]) -> Iterator[list[tuple[Table, Piece]]]:
    start = 0
    for stop, (table, _) in enumerate(filled, 1):
        if table.ends_object or stop == len(filled):
            yield filled[start:stop]
            start = stop


def combine(pieces: list[Piece], block: Block) -> Piece:
    """One piece with these rows in place of the pieces' own."""
    first = next(piece for piece in pieces if piece.rows)
    return Piece(
        block,
        first.headings,
        paths=first.paths,
        member=first.member,
        lines=sum(piece.lines for piece in pieces),
        skipped=[error for piece in pieces for error in piece.skipped],
        rules=next((piece.rules for piece in pieces if piece.rules), None),
        notes=list(_notes(pieces)),
        holds_gil=first.holds_gil,
    )


def _notes(pieces: Iterable[Piece]) -> Iterable[Note]:
    return {note.topic: note for piece in pieces for note in piece.notes}.values()


def entry_of(source: Source, crc32: int = UNKNOWN) -> Entry:
    return Entry(source.path, source.size, source.mtime_ns, crc32)


def member_entry(path: str, member: str) -> Entry:
    return Entry(f"{path}:{member}", role=Role.GROUP)


def _crc32(source: Source) -> int:
    return UNKNOWN if source.data is None else isal_zlib.crc32(source.data)
