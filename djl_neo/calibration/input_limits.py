"""Limits the size and depth of a row, so that no file can exhaust the host's memory, and defines `DataError`."""

MAX_ROW_CHARACTERS = 32_000_000  # about 8 million tokens
MAX_DEPTH = 64
MAX_ROW_IMAGES = 64
MAX_CAPTURED_MESSAGES = 10_000  # finding the turns that a template drops takes quadratic time

ROW_TOO_LONG = f"the row is longer than {MAX_ROW_CHARACTERS:,} characters; split it, or save it as a .txt file"
ROW_TOO_DEEP = f"the row is nested more than {MAX_DEPTH} levels deep; keep only its text or messages"


class DataError(Exception):
    """A fault in the data. It never quotes the data. The caller adds the option and the file's name."""

    def __init__(self, problem: str, position: int | None = None) -> None:
        super().__init__(problem)
        self.position = position  # the line of a text file, or the row of a binary one, from 1


def is_too_deep(value: object) -> bool:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return depth > MAX_DEPTH
