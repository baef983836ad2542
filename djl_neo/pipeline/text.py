"""A plan's windows of tokens."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from djl_neo.report import Report
from djl_neo.runtimes.plan import Plan

if TYPE_CHECKING:
    from djl_neo.calibration.windows import Windows


def windows_for(plan: Plan, held_first: int | None = None) -> Windows:
    """`held_first` is for a checkpoint that exists: the windows that were asked for as held out when it was made."""
    from djl_neo.calibration.windows import make_windows

    assert plan.data
    sampling = plan.sampling
    sizes = sampling.calib_size, sampling.window_length, sampling.random_seed, sampling.eval_size
    return make_windows(plan.data, plan.source.tokenizer(), *sizes, plan.eval_data, held_first)


def held_out_first(report: Report, inputs: dict[str, Any]) -> int:
    apart = inputs.get("evaluation") not in (None, inputs.get("calibration"))
    return report.get("held_out_first", 0 if apart else inputs["windows"]["eval_size"])
