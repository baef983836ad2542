"""Turns files, S3 objects and Hub datasets into sequences of tokens for calibration and evaluation.

source -> records (as a file stores them) -> rows (a text or a conversation) -> sampling -> tokens -> sequences

`rows` reads conversations with `messages` and `capture`; `coverage` then finds any text that it did not read.
For a vision-language model it also reads `images`, and `image_samples` makes whole samples of those rows.
"""
