"""That a stored folder is still the model which its report describes, and that no output replaces an input."""

import logging
import os
from pathlib import Path

from djl_neo.errors import InputError
from djl_neo.model.files import COMPANION_PATTERNS, PROSE, is_named
from djl_neo.settings.sources import Settings
from djl_neo.store.holds import hold
from djl_neo.store.inventory import INVENTORY, differences, listing_of
from djl_neo.store.local import LocalCache
from djl_neo.store.location import locate
from djl_neo.store.output import check_output

logger = logging.getLogger(__name__)

# Nobody edits these by hand. A chat template or config.json may be changed on purpose.
_NEVER_EDITED = ("*.safetensors", "*.bin", "*.engine", "*.index.json", "tokenizer.json", "*.model", "tekken.json")
_OF_THE_MODEL = (*_NEVER_EDITED, *COMPANION_PATTERNS, "config.json", "*quant*.json", "djl_neo*.json", "report.json")


def require_intact(folder: Path, settings: Settings, cache: LocalCache | None = None) -> None:
    """A host hashes a file once, so later starts cost one `stat` for each."""
    hold(folder)
    if not (listing := listing_of(folder)):
        if (folder / INVENTORY).exists():
            raise InputError(f"{folder / INVENTORY} is damaged, so the folder cannot be checked; copy it again")
        return
    cache_dir = settings.options.build_cache_dir
    cache = cache or LocalCache(locate(cache_dir, settings.home if cache_dir else None))
    own = {name: listing[name] for name in listing if "/" not in name and is_named(name, _OF_THE_MODEL)}
    found = differences(folder, {name: own[name] for name in own if not is_named(name, PROSE)}, cache.digests.of)
    cache.save_digests()
    if damaged := [f"{name} is {fault}" for name, fault in found.items() if is_named(name, _NEVER_EDITED)]:
        raise InputError(
            f"{folder} is not the model that was built and measured: {', '.join(damaged[:5])}; copy it again, or "
            "build it again from the original"
        )
    if found:
        logger.warning("Changed in %s since the build, and so not what was measured: %s", folder, ", ".join(found))


def check_destination(output: Path, settings: Settings) -> None:
    """Compares folders by identity, so no link, mount or other spelling hides that two are one."""
    if output.is_dir():
        destination = output.stat()
        for path in _inputs(settings):
            places = (place for spelt in (path.absolute(), path.resolve()) for place in (spelt, *spelt.parents))
            if any(place.exists() and os.path.samestat(place.stat(), destination) for place in places):
                raise InputError(
                    f"--output {output} holds {path}, which this command reads and would destroy; name another folder"
                )
    check_output(output)


def _inputs(settings: Settings) -> list[Path]:
    options, base = settings.options, settings.home or Path.cwd()
    named = (options.calib_dataset, options.eval_dataset, options.build_cache_dir)
    roots = [settings.home, settings.source.local]
    roots += [base / os.path.expanduser(name.removeprefix("file://")) for name in named if name]
    existing = [Path(os.path.normpath(root)) for root in dict.fromkeys(roots) if root and os.path.exists(root)]
    return existing + [path for root in existing for path in root.rglob("*") if path.is_symlink() and path.exists()]
