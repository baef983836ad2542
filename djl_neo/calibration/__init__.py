"""Files, S3 objects and Hub ids in; token windows out.

source -> records (decoding, *_records) -> rows -> sampling -> tokens -> windows
"""
