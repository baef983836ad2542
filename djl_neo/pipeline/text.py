"""A plan's calibration sequences and held-out samples."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING

from djl_neo.errors import InputError
from djl_neo.report.files import read_report
from djl_neo.runtimes.plan import Plan
from djl_neo.store.entry import UNNAMED_RELEASE, CacheEntry

if TYPE_CHECKING:
    from djl_neo.calibration.sequences import Sequences


def sequences_for(plan: Plan, weights: CacheEntry | None = None) -> Sequences:
    """With stored `weights`, the calibration text is what they saw, and so the held-out text is what they did not."""
    from djl_neo.calibration.sequences import make_sequences

    assert plan.data
    text, context = plan.calib_config, plan.limits.max_seq_len
    sizes = text.calib_size, text.seq_length, text.random_seed, text.eval_size
    first, whole = (held_out_first(weights), weights.release != UNNAMED_RELEASE) if weights else (None, True)
    processor = plan.source.processor if plan.config.takes_images else None
    return make_sequences(plan.data, plan.source.tokenizer(), *sizes, plan.eval_data, context, first, whole, processor)


def tried_quietly(plan: Plan, weights: CacheEntry | None = None) -> Sequences | None:
    """Logs nothing, since the result may go unused. An error that matters comes again from the build."""
    from djl_neo.calibration import sequences

    logger = logging.getLogger(sequences.__name__)
    logger.disabled = True
    try:
        return sequences_for(plan, weights)
    except InputError:
        return None
    finally:
        logger.disabled = False


def held_out_first(weights: CacheEntry) -> int:
    """The `eval_size` that was taken out of the calibration data when these weights were made."""
    inputs = weights.inputs
    apart = inputs.get("evaluation") not in (None, inputs.get("calibration"))
    return read_report(weights.folder).get("held_out_first", 0 if apart else inputs["windows"]["eval_size"])
