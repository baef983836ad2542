"""The build cache: content keys, locks and atomic publication, on a disk and in a bucket."""
