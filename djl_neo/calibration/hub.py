"""Streams a dataset from the Hugging Face Hub through `datasets`."""

import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from djl_neo.calibration.columns import chosen_columns, useful
from djl_neo.calibration.dataset import DataSource
from djl_neo.calibration.folders import DEFAULT_SPLIT, listed
from djl_neo.calibration.omissions import Notes
from djl_neo.calibration.rows import Row, has_images
from djl_neo.errors import InputError, NeoError
from djl_neo.store.entry import digest_of

logger = logging.getLogger(__name__)

# A Hub dataset may hold terabytes, so we read the beginnings of evenly spaced shards.
MAX_SHARDS = 8
MAX_CHARACTERS = 128_000_000
CHARACTERS_PER_IMAGE = 64_000  # what a row with images counts as, so that 2,000 of them are read

_COMMIT = re.compile(r"[0-9a-f]{40}")
_TIMEOUT_SECONDS = 10


@dataclass(kw_only=True)
class HubData(DataSource):
    def __post_init__(self) -> None:
        self._name, _, revision = self.label.partition("@")
        self._revision = revision or "main"

    def digest(self) -> str:
        # A commit is a hash of the content, so a warm start needs neither the data nor `datasets`.
        return digest_of([self._commit, self.config, self.split])

    @cached_property
    def _commit(self) -> str:
        if _COMMIT.fullmatch(self._revision):
            return self._revision
        try:
            commit = self._dataset_info(self._revision).sha
        except ConnectionError as error:
            with suppress(OSError):
                if _COMMIT.fullmatch(commit := self._commit_file().read_text()):
                    logger.warning("The Hub cannot be reached; taking %s to be at commit %s still", self.label, commit)
                    return commit
            raise self._unreachable(error) from None
        with suppress(OSError):
            self._commit_file().write_text(commit)
        return commit

    def _commit_file(self) -> Path:
        from huggingface_hub import cached_assets_path

        return cached_assets_path("djl_neo", self._name, self._revision) / "commit"

    def _dataset_info(self, revision: str) -> Any:
        from huggingface_hub import HfApi

        try:
            return HfApi().dataset_info(self._name, revision=revision, timeout=_TIMEOUT_SECONDS)
        except Exception as error:  # which HTTP library raises depends on the version of huggingface_hub
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status in (400, 401, 403, 404) or type(error).__name__ == "HFValidationError":
                raise self.error(
                    "there is no such file or folder, and the Hub shows no such dataset or revision; "
                    "correct the name (owner/dataset), or set HF_TOKEN if it is private or gated"
                ) from None
            raise ConnectionError(f"HTTP {status}" if status else type(error).__name__) from None

    def _unreachable(self, error: ConnectionError) -> InputError:
        return self.error(
            f"there is no such file or folder, and the Hub cannot be reached ({error}); "
            "correct the name, or pack the data as calibration.jsonl"
        )

    def _read(self, notes: Notes) -> Iterator[Row]:
        try:
            yield from self._read_shards(self._open(notes), notes)
        except NeoError:
            raise
        except Exception as error:  # The message of a parser inside `datasets` may quote the data.
            raise self.error(
                f"`datasets` could not read it ({type(error).__name__}); "
                "check the network and HF_TOKEN, or download its files and name their folder"
            ) from None

    def _open(self, notes: Notes) -> Any:
        try:
            files = [file.rfilename for file in self._dataset_info(self._commit).siblings or ()]
        except ConnectionError as error:
            raise self._unreachable(error) from None
        if f"{self._name.rpartition('/')[2]}.py" in files:
            raise self.error("it is loaded by a script, which we do not run; export its text as calibration.jsonl")
        import datasets

        try:
            splits = datasets.load_dataset(self._name, self.config, revision=self._commit, streaming=True)
        except ValueError:
            configs = datasets.get_dataset_config_names(self._name, revision=self._commit)
            if self.config in configs or (self.config is None and len(configs) == 1):
                raise
            problem = f"it has no config {self.config}" if self.config else "it has several configs"
            raise self.error(f"{problem}; set calib_config to one of {listed(configs)}") from None
        if self.split not in splits and (self.split != DEFAULT_SPLIT or len(splits) > 1):
            raise self.error(f"it has no split {self.split}; set calib_split to one of {listed(sorted(splits))}")
        dataset = splits[self.split if self.split in splits else next(iter(splits))]
        if not dataset.features:
            return dataset
        chosen, warn = chosen_columns(self.column), partial(notes.about_file, self.label)
        dataset = dataset.select_columns(useful(dataset.features.arrow_schema, chosen, self.reads_images, warn))
        # `datasets` would decode media, and for that fetch any address or read any file that a row names.
        features = dataset.features.copy()
        media = list(_media(features))
        for feature in media:
            feature.decode = False
        return dataset.cast(features) if media else dataset

    def _read_shards(self, dataset: Any, notes: Notes) -> Iterator[Row]:
        from datasets.distributed import split_dataset_by_node

        total = dataset.n_shards
        count = min(total, MAX_SHARDS)
        whole = count == total
        for index in (number * total // count for number in range(count)):
            name = f"{self.label}, shard {index + 1}" if total > 1 else self.label
            characters = 0
            records = enumerate(split_dataset_by_node(dataset, index, total), 1)
            for row in self._read_records(records, name, "row", notes):
                yield row
                characters += len(row) + 1 + CHARACTERS_PER_IMAGE * has_images(row)
                if characters > MAX_CHARACTERS // count:
                    whole = False
                    break
        if not whole:
            notes.warn(
                f"{self.option}: {self.label} is large, so the sample comes from the beginnings of {count} of its "
                f"{total} shards; to sample all of it, download it and name the folder"
            )


def _media(feature: Any) -> Iterator[Any]:
    """The images, sounds and other files among `datasets`' features, at any depth."""
    if isinstance(feature, dict | list):
        for inner in feature.values() if isinstance(feature, dict) else feature:
            yield from _media(inner)
    elif hasattr(feature, "feature"):
        yield from _media(feature.feature)
    elif hasattr(feature, "decode") and "binary" in str(feature.pa_type):
        yield feature
