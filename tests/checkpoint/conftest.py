import itertools

import pytest

from tests.from_ids import build_checkpoints
from tests.tiny_models import random_sequences


@pytest.fixture
def build(tmp_path):
    """Builds recipes in one pass; each result also has its `folder`."""
    numbers = itertools.count()

    def build(model, *recipes, sequences=None, held_out=None, **options):
        folders = [tmp_path / f"checkpoint-{next(numbers)}" for _ in recipes]
        for folder in folders:
            folder.mkdir()
        sequences = random_sequences(16) if sequences is None else sequences
        held_out = random_sequences(2, seed=1) if held_out is None else held_out
        results = build_checkpoints(model, list(zip(recipes, folders, strict=True)), sequences, held_out, **options)
        return [result | {"folder": folder} for result, folder in zip(results, folders, strict=True)]

    return build
