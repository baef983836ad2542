"""`djl-neo verify`: every byte of a deployment, a pack or a cache against its digests, with none taken from memory."""

from pathlib import Path
from typing import Any

from djl_neo.errors import InputError
from djl_neo.store.entry import KEY_PATTERN, KINDS, MANIFEST
from djl_neo.store.holds import hold
from djl_neo.store.inventory import INVENTORY, differences, listing_of
from djl_neo.store.location import FOLDER_NAME, is_cache


def verify(folder: Path) -> dict[str, Any]:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder; name a deployment, a packed folder or a cache")
    caches = [cache for cache in (folder, folder / FOLDER_NAME) if is_cache(cache)]
    entries = [entry for cache in caches for kind in KINDS for entry in sorted(cache.glob(f"{kind}/*"))]
    stored = [folder] if (folder / INVENTORY).exists() or (folder / MANIFEST).exists() else []
    if not stored and not caches:
        raise InputError(
            f"{folder} has no {INVENTORY} or {MANIFEST} to check it against; name a cache, or a folder that "
            "`build --output`, `pack` or a Neo job made"
        )
    stored += [entry for entry in entries if KEY_PATTERN.fullmatch(entry.name)]
    files, sizes_only, problems = 0, 0, dict[str, str]()
    for each in filter(hold, stored):
        listing = listing_of(each)
        record = INVENTORY if (each / INVENTORY).exists() else MANIFEST
        found = differences(each, listing) if listing else {record: "unreadable"}
        problems |= {(each / name).relative_to(folder).as_posix(): fault for name, fault in found.items()}
        files += len(listing or ())
        sizes_only += sum(isinstance(value, int) for value in (listing or {}).values())
    return {"files": files, "sizes_only": sizes_only, "problems": problems}
