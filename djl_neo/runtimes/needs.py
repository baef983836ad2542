"""What a runtime can do only in some of its versions."""

from collections.abc import Callable
from dataclasses import dataclass

from djl_neo.host.gpus import dotted
from djl_neo.host.packages import Version
from djl_neo.runtimes.plan import Plan


@dataclass(frozen=True)
class Need:
    """`since` is the first version that is known to have it, and `until` the last."""

    feature: str  # completes "vLLM 0.8 cannot ..."
    applies: Callable[[Plan], object]
    otherwise: str  # what to do, short of changing the image
    since: Version = (0, 0)
    until: Version | None = None

    def unmet(self, title: str, version: Version, plan: Plan) -> str | None:
        if self.since <= version <= (self.until or version) or not self.applies(plan):
            return None
        able = f"{dotted(self.since)} or later" if version < self.since else f"{dotted(self.until or version)} or older"
        return f"{title} {dotted(version)} cannot {self.feature}; {self.otherwise}, or use an image with {able}."
