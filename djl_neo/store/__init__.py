"""Stores builds under content keys, with locks and atomic publication, on a disk and in an S3 bucket."""
