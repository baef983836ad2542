"""Files, S3 objects and Hub ids in; token windows out.

source -> records (decoding, json_records, tables) -> rows -> sampling -> windows
"""
