"""Says ahead of a start what it would find in the cache, and whether it would be refused or run out of time."""

import json
from collections.abc import Iterator
from typing import Any

from djl_neo.errors import InputError
from djl_neo.pipeline.checkpoint import SAGEMAKER_LIMIT, BuiltCheckpoint, from_entry
from djl_neo.pipeline.inputs import checkpoint_inputs, text_inputs
from djl_neo.pipeline.known_faults import known_fault
from djl_neo.pipeline.originals import ModelFiles
from djl_neo.planning.estimates import ready_parts
from djl_neo.runtimes.plan import Plan
from djl_neo.store.bucket import BucketError
from djl_neo.store.cache import Cache
from djl_neo.store.entry import CHECKPOINTS, DEPLOYMENTS, REJECTIONS, CacheEntry, make_key, weights_key


def start_warnings(plan: Plan, cache: Cache) -> list[str]:
    return [*overrun(plan), *uncached(plan, cache)]


def overrun(plan: Plan, platform_limit: int = SAGEMAKER_LIMIT) -> Iterator[str]:
    """SageMaker's own limit applies beside the server's, where the target is one of its instances."""
    seconds, limit, name = sum(ready_parts(plan).values()), plan.build.timeout_seconds, "option.model_loading_timeout"
    if "target_instance_type" in plan.spellings and platform_limit < limit:
        limit, name = platform_limit, "SageMaker's startup timeout"
    if seconds > limit:
        remedies = ["raise it"] * (limit < SAGEMAKER_LIMIT or "target_instance_type" not in plan.spellings)
        remedies += ["build ahead with djl-neo pack --built"] * bool(plan.recipe)
        yield (
            f"A first start takes roughly {seconds:,} s, and {name} ends it after {limit:,}; "
            f"{', or '.join(remedies) or 'pack the weights, or choose a smaller format'}."
        )


def measured(plan: Plan, cache: Cache) -> BuiltCheckpoint | None:
    """What `compare` or a build stored on this host for this very plan, judged by the plan's limits."""
    entries = _of_same_recipe(plan, cache)
    key = make_key(inputs) if entries and (inputs := _inputs(plan, cache)) else None
    return next((from_entry(plan, entry, cached=True) for entry in entries if entry.key == key), None)


def uncached(plan: Plan, cache: Cache) -> Iterator[str]:
    if not plan.build.require_cached:
        return
    given = plan.spell("require_cached")

    def refused(what: str) -> str:
        return f"{given} would refuse a start: the cache has no {what} for these inputs; fill it with djl-neo build."

    if plan.runtime_recipe and not cache.bucket and not cache.local.folders(DEPLOYMENTS):
        yield refused(f"{plan.method} engine")
    for attempt in (plan, *plan.fallbacks) if plan.recipe else ():
        entries = _of_same_recipe(attempt, cache)
        if attempt.candidate and attempt.candidate.is_optional and not entries:
            continue
        inputs = _inputs(attempt, cache) if entries or cache.bucket else None
        if (entries or cache.bucket) and not inputs:
            yield f"{given} was not checked, since the cache's keys come from weights that are not on this host."
            return
        entry = next((each for each in entries if inputs and weights_key(each.inputs) == weights_key(inputs)), None)
        try:
            if not entry and not (inputs and _is_shared(inputs, cache)):
                yield refused(f"{attempt.method} checkpoint")
        except BucketError as error:
            yield f"{given} was not checked: {error}"
        if not entry or from_entry(attempt, entry, cached=True).passed:
            return


def _is_shared(inputs: dict[str, Any], cache: Cache) -> bool:
    if not cache.bucket:
        return False
    found = any(cache.bucket.has(kind, make_key(inputs)) for kind in (CHECKPOINTS, REJECTIONS))
    return found or bool(cache.shared_with_same_weights(inputs))


def _of_same_recipe(plan: Plan, cache: Cache) -> list[CacheEntry]:
    """The entries that may be the plan's. Without any, the weights need not be hashed."""
    if not plan.recipe:
        return []
    recipe = json.loads(json.dumps(plan.recipe.key()))  # as it is stored
    config = cache.local.digests.of([plan.config.path])[plan.config.path]
    return [
        entry
        for kind in (CHECKPOINTS, REJECTIONS)
        for entry in cache.local.entries(kind)
        if entry.inputs.get("recipe") == recipe
        and entry.inputs.get("model", {}).get("config.json") == config
        and not known_fault(plan, entry)
    ]


def _inputs(plan: Plan, cache: Cache) -> dict[str, Any] | None:
    """None where neither this host nor the Hub's listing has the weights' digests. No weights are downloaded."""
    try:
        files = ModelFiles.hashed(plan.config.path.parent, cache.local)
    except InputError:
        if plan.source.local or not plan.source.listing():
            return None
        files = ModelFiles.for_lookup(plan.source, cache.local)
    return checkpoint_inputs(plan, files.digests, text_inputs(plan, cache.local))
