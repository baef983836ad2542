"""Finds a plan's checkpoint in the cache or quantizes the model, and judges the result by the quality limits."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from djl_neo.checkpoint.plain_copy import needs_rewriting, write_plain_copy
from djl_neo.errors import InputError, NeoError
from djl_neo.model.files import MERGE_IT, adapter_files, companion_files
from djl_neo.pipeline import reuse
from djl_neo.pipeline.inputs import checkpoint_inputs, code_inputs, text_inputs
from djl_neo.pipeline.integrity import verified_report
from djl_neo.pipeline.known_faults import known_fault
from djl_neo.pipeline.originals import ModelFiles
from djl_neo.pipeline.reports import measured_report, source_report, with_layer_numbers
from djl_neo.pipeline.text import sequences_for
from djl_neo.planning.budget import as_built
from djl_neo.planning.checks import check_disk
from djl_neo.planning.estimates import estimate, weight_bytes
from djl_neo.report import Report, gate
from djl_neo.report.files import REPORT_HTML, read_report, write_report
from djl_neo.runtimes.plan import Plan
from djl_neo.runtimes.registry import BACKENDS
from djl_neo.store.cache import Cache
from djl_neo.store.entry import CHECKPOINTS, REJECTIONS, UNNAMED_RELEASE, CacheEntry, make_key
from djl_neo.store.files import place_files, size_of

logger = logging.getLogger(__name__)


SAGEMAKER_LIMIT = 3600  # the most that ContainerStartupHealthCheckTimeoutInSeconds can be


@dataclass(frozen=True)
class BuiltCheckpoint:
    plan: Plan
    folder: Path  # the user's own folder where there was nothing to quantize or merge
    files: dict[str, str]  # the digests of the model's files in it, which leaves out the reports
    report: Report
    cached: bool  # nothing had to be calibrated
    entry: CacheEntry | None = None
    source: ModelFiles | None = None  # where we did not quantize

    @property
    def passed(self) -> bool:
        return self.report["verdict"] != gate.FAILED


def from_entry(plan: Plan, entry: CacheEntry, cached: bool) -> BuiltCheckpoint:
    """A stored checkpoint or rejection, judged by this plan's limits."""
    report = _judged(read_report(entry.folder), plan)
    plan = as_built(plan, report.get("budget", ()))
    return BuiltCheckpoint(plan, entry.folder, entry.model_digests, report, cached, entry)


def from_source(plan: Plan, cache: Cache) -> BuiltCheckpoint:
    """The weights as they came: unquantized by request, already quantized, or left to the runtime's quantizer."""
    folder = plan.source.folder()
    source = ModelFiles.hashed(folder, cache.local)
    carried = verified_report(folder, cache.local) if plan.prequantized else None
    if plan.prequantized and adapter_files(folder):
        raise InputError(f"The adapter in {folder} cannot be merged into quantized weights; {MERGE_IT}")
    entry = _plain_copy(plan, source, cache) if not plan.prequantized and needs_rewriting(folder) else None
    folder, files = (entry.folder, entry.digests) if entry else (folder, source.digests)
    report = source_report(plan, carried, sum((folder / name).stat().st_size for name in files))
    # The limits that a checkpoint of ours was built under stand until the user sets others.
    report = gate.judge(report, plan.quality_limits, report.get("quality_limits"))
    return BuiltCheckpoint(plan, folder, files, report, cached=True, entry=entry, source=source)


def _plain_copy(plan: Plan, source: ModelFiles, cache: Cache) -> CacheEntry:
    """The source with its adapter merged, and its tensors under their plain names. It stays on this host."""
    inputs = {"model": source.digests, "recipe": {"method": "none"}, **code_inputs(plan)}
    key = make_key(inputs)
    if entry := cache.local.find(CHECKPOINTS, key):
        return entry
    with cache.building(key), cache.local.staged(key) as staging:
        if entry := cache.local.find(CHECKPOINTS, key, warn=False):
            return entry
        check_disk(plan, cache.local.folder, sum((source.folder / name).stat().st_size for name in source.digests))
        write_plain_copy(source.folder, staging, plan.source.trust_remote_code)
        companions = (file.relative_to(source.folder).as_posix() for file in companion_files(source.folder))
        place_files(source.folder, companions, staging)
        source.require_unchanged()
        return cache.commit(staging, CHECKPOINTS, inputs)


def quantized(plans: Sequence[Plan], cache: Cache, only_stored: bool = False) -> list[BuiltCheckpoint]:
    """A checkpoint for each plan of one model and text. Those that the cache lacks share one calibration pass, or with
    `only_stored` are left out."""
    started = time.monotonic()
    text = text_inputs(plans[0], cache.local)  # first: data that cannot be reached should not wait for a download
    source = ModelFiles.for_lookup(plans[0].source, cache.local)
    requests = [_Lookup(plan, text, source) for plan in plans]
    for request in _not_on_this_host(requests, source, cache, is_first_try=True):
        if not source.unhashed:
            with cache.building(request.key):
                request.look_up(cache, locked=True)
                if not request.result:
                    request.reuse_weights(cache)
    if not only_stored and (missing := [request for request in requests if not request.result]):
        _calibrate(missing, source, cache, started)
    for request in requests:
        if request.result and (entry := request.result.entry):
            if not request.is_new:
                logger.info("Found the %s %s in %s", request.plan.method, entry.kind.removesuffix("s"), entry.folder)
                _mention_gain(request.plan, entry)
            cache.share(entry, fresh=request.is_new)
    return [request.result for request in requests if request.result]


def keep_report(checkpoint: BuiltCheckpoint, cache: Cache) -> Path:
    """Stores a failed checkpoint's report, with this start's limits and advice, and returns the path of its page."""
    inputs = checkpoint.entry.inputs if checkpoint.entry else {"model": checkpoint.files}
    key = make_key(inputs)
    with cache.building(key):
        entry = cache.local.find(REJECTIONS, key, warn=False)
        entry = None if entry and known_fault(checkpoint.plan, entry) else entry
        if not entry or read_report(entry.folder) != checkpoint.report:
            with cache.local.staged(key) as staging:
                known = entry.model_digests if entry else {}
                if entry:
                    place_files(entry.folder, known, staging, link=entry.folder.is_relative_to(cache.local.folder))
                write_report(staging, checkpoint.report)
                entry = cache.commit(staging, REJECTIONS, inputs, known, entry if known else checkpoint.entry)
    return entry.folder / REPORT_HTML


class _Lookup:
    """One plan's search for its checkpoint."""

    def __init__(self, plan: Plan, text: dict[str, Any], source: ModelFiles) -> None:
        self.plan, self._text, self.source = plan, text, source
        self.result: BuiltCheckpoint | None = None
        self.is_new = False
        self._outdated: BuiltCheckpoint | None = None  # a hit that is to be scored again
        self.fault: str | None = None  # of a stored entry that would otherwise have served

    @property
    def inputs(self) -> dict[str, Any]:
        return checkpoint_inputs(self.plan, dict(self.source.digests), self._text)

    @property
    def key(self) -> str:
        assert not self.source.unhashed
        return make_key(self.inputs)

    def is_sound(self, entry: CacheEntry) -> bool:
        fault = known_fault(self.plan, entry)
        self.fault = self.fault or fault
        return fault is None

    def look_up(self, cache: Cache, locked: bool, warn: bool = False) -> None:
        """A stored rejection is also a hit while it misses the limits, since measuring again would change nothing."""
        for kind in (CHECKPOINTS, REJECTIONS):
            entry = cache.fetch(kind, self.key, self.is_sound) if locked else cache.local.find(kind, self.key, warn)
            if entry and (locked or self.is_sound(entry)):
                found = from_entry(self.plan, entry, cached=True)
                if kind == CHECKPOINTS or not found.passed:
                    if not reuse.is_outdated(entry, found.report, self.plan):
                        self.result = found
                        return
                    self._outdated = self._outdated or found

    def reuse_weights(self, cache: Cache) -> None:
        """Reuses an entry that differs only in files such as a README, in its verdict, or in its held-out text."""
        for relative in reuse.relatives(self.plan, self.inputs, cache, self.is_sound):
            if report := reuse.report_for(self.plan, self.inputs, relative):
                with cache.local.staged(self.key) as staging:
                    known = reuse.place_weights(relative, self.source.folder, self.source.digests, staging, cache)
                    self.source.require_unchanged()
                    self.store(staging, report, cache, relative, known)
                return
        self.result = self._outdated  # its report says that its figures are of the earlier kind

    def store(
        self,
        staging: Path,
        report: Report,
        cache: Cache,
        reused: CacheEntry | None = None,
        known: dict[str, str] | None = None,
    ) -> None:
        """A rejection keeps its weights, for a looser limit, but no deployment is ever made of it."""
        report = _judged(report, self.plan)
        kind = REJECTIONS if report["verdict"] == gate.FAILED else CHECKPOINTS
        write_report(staging, report)
        entry = cache.commit(staging, kind, self.inputs, known, reused)
        logger.info("Stored the %s %s in %s", self.plan.method, kind.removesuffix("s"), entry.folder)
        self.result, self.is_new = from_entry(self.plan, entry, cached=reused is not None), True


def _not_on_this_host(requests: list[_Lookup], source: ModelFiles, cache: Cache, is_first_try: bool) -> list[_Lookup]:
    """Afterwards the keys are known, unless all are sure to miss: here and, on the first try, in the bucket."""
    if source.unhashed:
        source.hash_if_stored([request.inputs for request in requests], cache.built_inputs(ask_bucket=is_first_try))
    for request in () if source.unhashed else requests:
        request.look_up(cache, locked=False, warn=is_first_try)
    return [request for request in requests if not request.result]


def _mention_gain(plan: Plan, entry: CacheEntry) -> None:
    if entry.release == UNNAMED_RELEASE and plan.data and plan.data.kind != "builtin":
        logger.info(
            "djl_neo %s made it, and read some conversations only in part. If your text has any, a new build may lose "
            "less: djl-neo cache prune --key %s",
            entry.release,
            entry.key,
        )


def _judged(report: Report, plan: Plan) -> Report:
    return gate.judge(with_layer_numbers(report, plan), plan.quality_limits, plan.default_limits)


def refuse_calibration(plan: Plan, kind: str, reason: str, cache: Cache) -> None:
    """Called before any calibration, which `option.require_cached` forbids."""
    if not plan.build.require_cached:
        return
    start = f"{plan.spell('require_cached')} forbids calibrating, and"
    if cache.bucket_failure:
        raise NeoError(f"{start} the bucket failed: {cache.bucket_failure}; repair that, or remove the option")
    raise InputError(
        f"{start} the cache has no {plan.method} {kind} for these inputs ({reason}); "
        "fill it with djl-neo build or prebuild, or remove the option"
    )


def _calibrate(requests: list[_Lookup], source: ModelFiles, cache: Cache, started: float) -> None:
    """The keys may be unknown until the weights have been read, so a build is locked and resumed under another name."""
    plan, listed = requests[0].plan, source.listed
    if listed:
        _explain_misses(requests, cache)  # which may refuse, before the download
        source = ModelFiles(plan.source.folder(), cache.local)  # the key will be that of the bytes which arrived
        for request in requests:
            request.source = source
    fingerprints = {"model": source.fingerprints()}
    with cache.local.unfinished(make_key({"of": [request.inputs | fingerprints for request in requests]})) as folder:
        cache.local.digests.reload()  # another process may have hashed the weights meanwhile, and built from them
        if not (requests := _not_on_this_host(requests, source, cache, is_first_try=False)):
            return
        if not listed:
            _explain_misses(requests, cache)
        cache.local.sweep()  # a process that this one waited for may have died
        plans = [request.plan for request in requests]
        # An engine's rank files come later, but finding no room for them after an hour would be too late.
        needed = estimate(plans[0]).disk_bytes if len(plans) == 1 else sum(map(weight_bytes, plans))
        check_disk(plans[0], cache.local.folder, needed - size_of(folder))
        if len(plans) == 1 or plans[0].candidate:  # a comparison builds what its runtime would refuse too
            BACKENDS[plans[0].runtime].preflight(plans[0], source.folder)
        reports = _quantize(plans, source, folder, started)
        source.require_unchanged()
        for name in (name for name, digest in listed.items() if source.digests.get(name, digest) != digest):
            logger.warning(
                "%s is not the file that the Hub lists, so other hosts will not find this build; delete it to have it "
                "downloaded again",
                source.folder / name,
            )
        for request, (staging, report) in zip(requests, reports, strict=True):
            with cache.building(request.key):
                request.look_up(cache, locked=False)  # one that appeared meanwhile may be in use, and so stays
                if not request.result:
                    request.store(staging, report, cache)


def _explain_misses(requests: list[_Lookup], cache: Cache) -> None:
    for request in requests:
        plan, level = request.plan, logging.WARNING if request.fault else logging.INFO
        reason = request.fault or cache.explain_miss(CHECKPOINTS, request.inputs, plan.build.require_cached)
        refuse_calibration(plan, "checkpoint", reason, cache)
        logger.log(level, "No cached %s checkpoint: %s", plan.method, reason)


def _quantize(plans: list[Plan], source: ModelFiles, unfinished: Path, started: float) -> list[tuple[Path, Report]]:
    from djl_neo.calibration.sequences import HeldOut
    from djl_neo.evaluate.probes import probe_prompts
    from djl_neo.pipeline.quantize import build_checkpoints
    from djl_neo.pipeline.resuming import Unfinished

    plan = plans[0]
    calib_config, tokenizer = plan.calib_config, plan.source.tokenizer()
    calibration, held_out, text = [], HeldOut(), None
    if plan.data:
        sequences = sequences_for(plan)
        calibration, held_out, text = sequences.samples, sequences.held_out, sequences.report
    # The time that missing text would have taken goes into a closer look at the rest.
    short = sum(map(len, calibration)) <= 3 / 4 * calib_config.calib_size * calib_config.seq_length
    recipes = [replace(plan.recipe, short_of_text=short) for plan in plans if plan.recipe]
    folders = [unfinished / f"checkpoint-{number}" for number in range(len(plans))]
    for folder in folders:
        folder.mkdir(exist_ok=True)
    results = build_checkpoints(
        source.folder,
        list(zip(recipes, folders, strict=True)),
        calibration,
        held_out.samples,
        probe_prompts(tokenizer),
        calib_config.batch_size,
        partial(_forecast, plan, started),
        plan.source.trust_remote_code,
        held_out.reserve,
        Unfinished(unfinished, source),
    )
    reports = (measured_report(plan, text, held_out.source, each) for plan, each in zip(plans, results, strict=True))
    return list(zip(folders, reports, strict=True))


def _forecast(plan: Plan, started: float, done: int, total: int, seconds: float) -> None:
    """After the first layer, logs how long the build will take, and warns if the server will time out first."""
    if done != 1:
        return
    projected = time.monotonic() - started + seconds * (total - 1)
    then = ", and then the engine is built" if BACKENDS[plan.runtime].builds_engine else ""
    if projected <= plan.build.timeout_seconds:
        logger.info("The checkpoint should take about %.0f s in all%s", projected, then)
        return
    logger.warning(
        "The checkpoint will take about %.0f s%s, which passes option.model_loading_timeout (%d s): a server that "
        "builds at startup gives up first. Raise it, and on SageMaker ContainerStartupHealthCheckTimeoutInSeconds "
        "too, whose limit is %d s; or build ahead of time with djl-neo pack --built",
        projected,
        then,
        plan.build.timeout_seconds,
        SAGEMAKER_LIMIT,
    )
