"""A plan's windows of tokens."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any

from djl_neo.calibration.source import builtin_data
from djl_neo.errors import InputError
from djl_neo.report import Report
from djl_neo.runtimes.plan import Plan

if TYPE_CHECKING:
    from djl_neo.calibration.sequences import Sequences


def sequences_for(plan: Plan, held_first: int | None = None) -> Sequences:
    """`held_first` is for a checkpoint that exists: the windows that were asked for as held out when it was made."""
    from djl_neo.calibration.sequences import make_sequences

    assert plan.data
    calib_config = plan.calib_config
    sizes = calib_config.calib_size, calib_config.seq_length, calib_config.random_seed, calib_config.eval_size
    return make_sequences(plan.data, plan.source.tokenizer(), *sizes, plan.eval_data, held_first)


def scored_text(plan: Plan, sequences: Sequences) -> str:
    """Where the held-out windows come from, as a report names it."""
    if any("the built-in text scores quality" in warning for warning in sequences.warnings):
        return builtin_data().label
    return plan.eval_data.label if plan.eval_data else "held out from the calibration data"


def sequences_for_rescoring(plan: Plan, held_first: int) -> Sequences | None:
    """None if the stored weights have seen text that a new build would be scored on, and no other takes its place."""
    sequences = _on_trial(plan, held_first)
    if sequences and (len(sequences.held_out) < plan.calib_config.eval_size or sequences.warnings):
        anew = _on_trial(plan)
        if not anew or scored_text(plan, anew) != scored_text(plan, sequences):
            return None
        if anew.held_out.numel() > sequences.held_out.numel():
            return None
    return sequences


def _on_trial(plan: Plan, held_first: int | None = None) -> Sequences | None:
    """Logs nothing, since these windows may go unused. An error that matters comes again from the build."""
    from djl_neo.calibration import sequences

    logger = logging.getLogger(sequences.__name__)
    logger.disabled = True
    try:
        return sequences_for(plan, held_first)
    except InputError:
        return None
    finally:
        logger.disabled = False


def held_out_first(report: Report, inputs: dict[str, Any]) -> int:
    apart = inputs.get("evaluation") not in (None, inputs.get("calibration"))
    return report.get("held_out_first", 0 if apart else inputs["windows"]["eval_size"])
