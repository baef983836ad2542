"""Opens a model from a folder or the Hub, and downloads only the files that are needed, when they are needed."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from djl_neo.errors import InputError
from djl_neo.formats import unified_config
from djl_neo.model.config import ModelConfig, read_config, refuse_ambiguous
from djl_neo.model.files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    COMPANION_PATTERNS,
    QUANTIZER_FILES,
    adapter_files,
    companion_files,
    read_adapter_config,
    read_json,
    refuse_lfs_pointer,
)

if TYPE_CHECKING:
    from djl_neo.model.processor import Processor

log = logging.getLogger(__name__)

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
# Many repositories hold their weights twice; the pickled ones are fetched only if they are all there is.
_WEIGHTS = ("model*.safetensors*", "pytorch_model*.bin*")
_SHA256 = re.compile(r"[0-9a-f]{64}")


@dataclass(frozen=True)
class ModelSource:
    location: str
    revision: str | None = None
    trust_remote_code: bool = False

    @property
    def local(self) -> Path | None:
        """The folder, unless the location is a Hub id."""
        return Path(self.location) if Path(self.location).is_dir() else None

    def config(self) -> ModelConfig:
        """The model's configuration. Of a Hub model, nothing else is fetched, unless it does not say enough."""
        config = read_config(self.local or self._config_folder, self.trust_remote_code)
        if not self.local and (not config.states_dtype or (self.trust_remote_code and "auto_map" in config.raw)):
            folder = self.without_weights() if config.states_dtype else self._snapshot
            config = read_config(folder, self.trust_remote_code)
        refuse_ambiguous(config)
        if self.local and adapter_files(self.local):
            read_adapter_config(self.local)
        return config

    def folder(self) -> Path:
        """The folder with the weights, which a Hub model is first downloaded to."""
        return self.local or self._snapshot

    def without_weights(self, *also: str) -> Path:
        """The same folder. Of a Hub model's weights and their index, only the files named in `also` are downloaded."""
        return self.local or (self._download(*also) if also else self._small_files)

    @property
    def commit(self) -> str:
        """Of a Hub model: the one whose config.json was checked, which the Hub's cache names a folder after.

        A branch may have moved since, and a mirror may list a newer commit than the one whose files it holds.
        """
        return self._config_folder.name

    def listing(self) -> dict[str, str]:
        """A Hub model's weight files, each with the SHA-256 that the Hub lists. An index, or a small file, has ""."""
        try:
            with self._hub() as hub:
                files = list(hub.HfApi().list_repo_tree(self.location, recursive=True, revision=self.commit))
        except InputError as error:  # as when offline, where the weights may be at hand all the same
            log.info(
                "The Hub did not list %s (%s), so its weights are needed", self.location, _first_line(error.__cause__)
            )
            return {}
        stated = {file.path: str(file.lfs and file.lfs.sha256) for file in files if hasattr(file, "lfs")}
        digests = {name: digest if _SHA256.fullmatch(digest) else "" for name, digest in stated.items()}
        kinds = ([name for name in digests if fnmatch(name, weights)] for weights in _WEIGHTS)
        return {name: "" if name.endswith(".json") else digests[name] for name in next(filter(None, kinds), ())}

    def tokenizer(self) -> Any:
        import transformers

        folder = self.without_weights()
        files = companion_files(folder)
        for file in files:
            refuse_lfs_pointer(file)
        # Without these files some versions of transformers make up an empty tokenizer instead of failing.
        if not any(re.search(r"tokenizer\.json|\.model|^vocab\.|tiktoken|tekken", file.name) for file in files):
            raise InputError(
                f"{folder} has no tokenizer; copy the model's tokenizer.json and tokenizer_config.json there."
            )
        try:
            if _is_from_a_later_transformers(folder):
                return transformers.PreTrainedTokenizerFast.from_pretrained(folder, extra_special_tokens={})
            return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=self.trust_remote_code)
        except Exception as error:  # the Rust library raises plain Exception
            if "trust_remote_code" in str(error) and not self.trust_remote_code:
                raise InputError(
                    f"The tokenizer in {folder} needs the code in that folder; set option.trust_remote_code=true "
                    "if you trust it."
                ) from error
            raise InputError(
                f"The tokenizer in {folder} cannot be loaded by transformers {transformers.__version__} "
                f"({_first_line(error)}); copy the model again, or use the version that saved it."
            ) from error

    def processor(self) -> Processor:
        from djl_neo.model.processor import Processor

        return Processor(self.folder(), self.trust_remote_code)

    @cached_property
    def _config_folder(self) -> Path:
        with self._hub() as hub:
            folder = Path(hub.hf_hub_download(self.location, "config.json", revision=self.revision)).parent
            with suppress(hub.errors.EntryNotFoundError):
                hub.hf_hub_download(self.location, unified_config.MAIN_FILE, revision=folder.name)
            return folder

    @cached_property
    def _small_files(self) -> Path:
        return self._download()

    @cached_property
    def _snapshot(self) -> Path:
        for weights in _WEIGHTS:
            if any((folder := self._download(weights)).glob(weights)):
                break
        return folder

    def _download(self, *weights: str) -> Path:
        wanted = ["config.json", "djl_neo.json", "report.json", ADAPTER_CONFIG, *ADAPTER_WEIGHTS, *COMPANION_PATTERNS]
        wanted += [*QUANTIZER_FILES, *["*.py"] * self.trust_remote_code, *weights]
        commit = self.commit
        with self._hub() as hub:
            return Path(hub.snapshot_download(self.location, revision=commit, allow_patterns=wanted))

    @contextmanager
    def _hub(self) -> Iterator[Any]:
        if not HUB_ID.fullmatch(self.location):
            raise InputError(f"The model {self.location!r} is neither a folder nor a Hub id; check option.model_id.")
        import huggingface_hub

        try:
            yield huggingface_hub
        except Exception as error:  # its errors have no common base, and change with its HTTP library
            raise InputError(
                f"The model {self.location!r} is not a folder, and the Hub did not deliver it ({_first_line(error)}); "
                "check option.model_id and option.revision, set HF_TOKEN for a gated model, or pack the weights."
            ) from error


def _is_from_a_later_transformers(folder: Path) -> bool:
    """Version 5 saves any tokenizer.json under a class name that version 4 lacks. The file itself is the same."""
    import transformers

    path = folder / "tokenizer_config.json"
    saved_as = read_json(path).get("tokenizer_class") if path.is_file() else None
    return saved_as == "TokenizersBackend" and not hasattr(transformers, saved_as)


def _first_line(error: BaseException | None) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0]
