from typing import Any

def count_feeds(data: Any, /) -> int: ...
def parse_lines(
    data: Any,
    values: Any,
    traits: Any,
    delimiter: bytes,
    trailing: bool,
    mark: bytes,
    missing_words: bytes,
    missing_numbers: bytes,
    /,
) -> bool: ...
def parse_cells(
    data: Any,
    values: Any,
    traits: Any,
    offsets: Any,
    mark: bytes,
    missing_words: bytes,
    missing_numbers: bytes,
    /,
) -> bool: ...
