"""`evaluate`: holds a checkpoint that we did not build, or a running endpoint, to its original on the user's data."""

import logging
import re
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from djl_neo.calibration.held_out import Amount, Request, Reserve
from djl_neo.calibration.sequences import HeldOut, evaluation_samples
from djl_neo.calibration.source import find_data
from djl_neo.calibration.turns import reply_in_text
from djl_neo.checkpoint.schema import stored_schemes
from djl_neo.errors import InputError
from djl_neo.evaluate.endpoint import EndpointClient
from djl_neo.evaluate.replies import Generated, count_runaways, much_longer
from djl_neo.evaluate.scores import Scorer
from djl_neo.evaluate.served import score_replies
from djl_neo.model.files import weight_files
from djl_neo.model.lazy import LazyModel
from djl_neo.model.sample import with_ids
from djl_neo.model.source import ModelSource
from djl_neo.planning.methods import method_of
from djl_neo.planning.planner import serving_options
from djl_neo.progress import Progress
from djl_neo.report import Report, gate
from djl_neo.report.files import FORMAT_VERSION, plain, publish_report
from djl_neo.runtimes.embedded.generate import greedy_replies
from djl_neo.runtimes.limits import context_length, sequence_length
from djl_neo.settings.sources import Settings
from djl_neo.store.cache import open_cache

logger = logging.getLogger(__name__)

_NEW_TOKENS = 256  # of the original's answer to a prompt, unless option.max_output_len says otherwise
_TEXT_TOKENS = 64  # that an endpoint adds to plain text
_CONCURRENT_REQUESTS = 4


def evaluate(candidate: str, settings: Settings, model_name: str | None = None) -> Report:
    """`settings` are the original's, with its data and any limits."""
    started, options = time.monotonic(), settings.options
    if options.eval_size == 0:
        raise InputError(f"{settings.spell('eval_size')} measures nothing; pass -o eval_size=8")
    is_url = bool(re.match("https?://", candidate, re.IGNORECASE))
    if is_url and options.max_perplexity_increase is not None:
        raise InputError(f"{settings.spell('max_perplexity_increase')} cannot be measured on an endpoint; remove it")
    if model_name and not is_url:
        raise InputError(f"--model names one of an endpoint's models, and {candidate} is no URL; remove the flag")
    run = _Evaluation(settings)
    report, bits = run.of_endpoint(candidate, model_name) if is_url else run.of_checkpoint(candidate)
    config = run.original.config
    report = {
        "format_version": FORMAT_VERSION,
        "model": {"architecture": config.architecture_name, "layers": config.layers},
        "prequantized": True,
        "calibration": None,
        "evaluation": run.data.label,
        "seconds": time.monotonic() - started,
        "peak_memory_bytes": None,
    } | report
    defaults = gate.default_limits(bits, config.shape.parameters)
    report = gate.judge(plain(report), gate.QualityLimits.of(options), defaults)
    cache = open_cache(options.build_cache_dir, settings.home)
    return report | {"page": str(publish_report(report, cache.local, "evaluation"))}


def _asked(sample: Request) -> object:
    """Two prompts with the same tokens may show different images."""
    return tuple(sample.prompt), sample.images


class _Evaluation:
    def __init__(self, settings: Settings) -> None:
        self._options = options = settings.options
        self._generated: dict[object, Generated] = {}  # the original's answers, by `_asked`
        self._source, folders = settings.source, (settings.home, settings.source.local)
        config = self._source.config()
        images = config.takes_images
        if options.eval_dataset:
            self.data = find_data(options.eval_dataset, *folders, "option.eval_dataset", images=images)
        else:
            column, split, name = options.calib_column, options.calib_split, options.calib_config
            self.data = find_data(options.calib_dataset, *folders, "option.calib_dataset", column, split, name, images)
        for warning in self.data.warnings:
            logger.warning("%s", warning)
        if config.quantization:
            raise InputError(f"--original {self._source.location} is itself quantized; name the unquantized model")
        self.original, self._tokenizer = (
            LazyModel(self._source.folder(), config.trust_remote_code),
            self._source.tokenizer(),
        )
        if obstacle := self.original.graph.obstacle:
            raise InputError(obstacle)
        self._context = sequence_length(serving_options(settings), context_length(config), context_length(config))

    def of_checkpoint(self, name: str) -> tuple[Report, int]:
        """Its part of the report, and the bits whose default limits apply."""
        source = self._candidate(name)
        folder, schemes = source.folder(), stored_schemes(source.config())
        scorer = Scorer(self.original, [folder])
        self._require_same_model(scorer.checkpoints[0].model, source)
        held_out = self._held_out()
        samples = self._answered(held_out.samples)
        reserve = Reserve(sample for sample in held_out.reserve.unseen if not sample.lacks_reply)
        (quality,) = scorer.conclude(scorer.score(samples), reserve)
        if asked := [sample for sample in samples if _asked(sample) in self._generated]:
            found = greedy_replies(folder, asked, list(map(self._room, asked)), source.trust_remote_code)
            quality["generated"] = count_runaways(list(map(self._expected, asked)), found)
        scheme = schemes.main if schemes else None
        report = {
            "method": method_of(scheme) if scheme else "checkpoint",
            "settings": {"candidate": Path(name).absolute().name if source.local else name}
            | (asdict(scheme) if scheme else {}),
            "quality": quality,
            "size_bytes": sum(file.stat().st_size for file in weight_files(folder)),
        }
        return report, min(each.weight_format.bits for each in schemes.by_target.values()) if schemes else 8

    def of_endpoint(self, url: str, model_name: str | None) -> tuple[Report, int]:
        endpoint, notes = EndpointClient(url, self._tokenizer, model_name), []
        samples = [each for each in self._answered(self._held_out().samples) if not (each.is_cut or each.lacks_reply)]
        samples = [each for each in samples if len(each.prompt) < self._context or not each.images]
        if not samples:
            raise self.data.error(f"no request fits the context of {self._context:,} tokens; raise option.max_seq_len")

        def ask(sample: Request) -> Generated:
            return endpoint.reply(sample.history, sample.prompt, self._room(sample))

        progress, given = Progress("Asking the endpoint, request", len(samples)), [ask(samples[0])]
        with ThreadPoolExecutor(_CONCURRENT_REQUESTS) as pool:
            for reply in pool.map(ask, samples[1:]):
                given.append(reply)
                progress.show(len(given))
        if not any(reply.ids for reply in given):
            raise InputError(f"{endpoint.label} answers with no token that the original knows; name its own original")
        quality = score_replies(self.original, self._tokenizer, samples, given)
        if replies := [(sample, reply) for sample, reply in zip(samples, given, strict=True) if sample.replies]:
            quality["generated"] = count_runaways(
                [self._expected(each) for each, _ in replies], [r for _, r in replies]
            )
        notes.append(
            f"The KL is along the endpoint's own replies, over the {max(len(top) for r in given for top in r.top)} "
            "likeliest tokens that it shows, so the full KL is a little higher. The default limit is that for 4 bits."
        )
        if endpoint.other_prompts:
            notes.append(
                f"The endpoint counted other prompt tokens than the original for {endpoint.other_prompts} of "
                f"{len(samples)} requests. Its chat template may differ, and the figures include that."
            )
            logger.warning("%s", notes[-1])
        report = {"method": "endpoint", "settings": {"candidate": endpoint.label}, "size_bytes": None}
        return report | {"quality": quality, "notes": notes}, 4

    def _candidate(self, name: str) -> ModelSource:
        folder = Path(name).expanduser()
        if not folder.is_dir() and not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name):
            raise InputError(f"{name} is no folder, Hub id or http(s) address; name a checkpoint or an endpoint")
        return ModelSource(str(folder) if folder.is_dir() else name, None, self._source.trust_remote_code)

    def _require_same_model(self, candidate: LazyModel, source: ModelSource) -> None:
        def sizes(model: LazyModel) -> dict[str, Any]:
            return {"layers": len(model.layers), "channels": model.config.shape.hidden_size, "tokens": model.vocab_size}

        for what, expected in sizes(self.original).items():
            if (found := sizes(candidate)[what]) != expected:
                raise InputError(
                    f"{source.location} has {found:,} {what}, and the original {expected:,}; "
                    "give --original the model that it was quantized from"
                )

    def _held_out(self) -> HeldOut:
        options = self._options
        amount = Amount(options.eval_size, min(options.calib_max_seq_length, self._context), self._context)

        def warn(warning: str) -> None:
            logger.warning("%s", warning)

        seed, processor = options.random_seed, self._source.processor
        return evaluation_samples(
            self.data, self._tokenizer, amount, seed, warn, keep_prompts=True, processor=processor
        )

    def _answered(self, samples: list[Request]) -> list[Request]:
        """With the original's greedy answer after each bare prompt."""
        numbers = [number for number, each in enumerate(samples) if each.lacks_reply and len(each) < self._context]
        if not numbers:
            return samples
        logger.info("Generating the original's answers to %d prompts", len(numbers))
        prompts, most = [samples[number].prompt for number in numbers], self._options.max_output_len or _NEW_TOKENS
        lengths = [min(most, self._context - len(prompt)) for prompt in prompts]
        asked = [samples[number] for number in numbers]
        answers = greedy_replies(self.original.folder, asked, lengths, self._source.trust_remote_code)
        samples = list(samples)
        for number, prompt, answer in zip(numbers, prompts, answers, strict=True):
            reply, sample = reply_in_text(self._tokenizer, len(prompt), answer.ids), samples[number]
            replies = (*(sample.replies or ()), reply)
            samples[number] = replace(with_ids(sample, prompt + answer.ids), replies=replies, lacks_reply=False)
            self._generated[_asked(sample)] = answer
        return samples

    def _expected(self, sample: Request) -> Generated:
        """The original's answer, or the data's."""
        prompt, has_ended = sample.prompt, int(sample.ids[-1]) in self._tokenizer.added_tokens_decoder
        return self._generated.get(_asked(sample)) or Generated(sample.ids[len(prompt) :].tolist(), "", has_ended)

    def _room(self, sample: Request) -> int:
        """The candidate may go on until its reply is much longer."""
        expected = self._expected(sample)
        wanted = much_longer(len(expected.ids)) if expected.has_ended else len(expected.ids)
        return max(1, min(wanted if sample.replies else _TEXT_TOKENS, self._context - len(sample.prompt)))
