"""Files, S3 objects and Hub ids in; token windows out.

source -> records (decoding, *_records) -> rows -> sampling -> tokens -> windows

`rows` reads conversations with `messages`, `parts` and `capture`; `coverage` then names what it did not read.
"""
