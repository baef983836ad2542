"""Defines `Backend`, the interface through which the rest of the package uses a runtime."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from djl_neo.formats.scheme import Scheme
from djl_neo.host.gpus import Capability, dotted
from djl_neo.host.packages import Version
from djl_neo.model.config import ModelConfig
from djl_neo.runtimes import Layout
from djl_neo.runtimes.kv_cache import whole_request_bytes
from djl_neo.runtimes.limits import context_length
from djl_neo.runtimes.plan import Plan
from djl_neo.runtimes.runtime import Runtime
from djl_neo.runtimes.serving import ServingOptions


@dataclass(frozen=True)
class Need:
    """A feature that only some versions of a runtime have: `since` is the first known to, and `until` the last."""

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


@dataclass(frozen=True)
class Quantizer:
    """A runtime's own quantizer. It runs inside `deploy`, makes no checkpoint and measures no quality."""

    name: str  # in option.quantizer
    advice: str  # for a model that ours cannot quantize


@dataclass(frozen=True, kw_only=True)
class Backend:
    """Every start imports every backend, so a function here imports torch, or the runtime itself, only when called."""

    name: str  # in option.runtime, in an image's SERVING_FEATURES and in a deployment's marker
    title: str  # in a sentence
    package: str | None  # what an image must carry for it
    installed_version: Callable[[], Version | None] = lambda: None
    default_version: Version = (0, 0)  # the default image's
    image_tag: str | None = None  # of that image, if AWS publishes it
    image_word: str = ""  # in the tag of every LMI image that carries the package
    newest_version: Version | None = None  # with a later one installed, `runtime=auto` skips it

    # What it can run. A check raises InputError; that of a split or a GPU gives a clause for a longer message.
    needs_gpu: bool  # otherwise it runs our own code on torch, in one process
    serves_adapters: bool = False
    batches_requests: bool = True
    uses_buckets: bool = False  # of KV cache lengths, where others have paged attention
    own_options: frozenset[str] = frozenset()  # the passed-through options that it reads
    # Why it cannot honour the values of those options, given the passed-through lines and the folder that has them.
    option_faults: Callable[[Mapping[str, str], Path | None], Iterable[str]] = lambda lines, home: ()
    reads: frozenset[str] = frozenset()  # other tools' layouts that it takes as they are, each by its `quant_method`
    default_length: Callable[[ModelConfig], int] = context_length  # of a sequence, where the user sets no limit
    w4a8_per_token: bool = False  # its kernel for INT4 weights takes FP8 inputs by token, and not under a stored scale
    runs_per_token: Callable[[ModelConfig, Scheme], bool] = lambda config, scheme: True
    # Globs for the linears that it cannot run in any of these schemes. A build for it leaves out those that exist.
    leaves_unquantized: Callable[[ModelConfig, list[Scheme]], Iterable[str]] = lambda config, schemes: ()
    needs: tuple[Need, ...] = ()
    context: Callable[[Plan], int] = lambda plan: context_length(plan.config)  # the positions that the model knows
    # Both GPU runtimes keep about a tenth of the memory for activations, workspaces and CUDA itself.
    usable_memory: Callable[[Plan], float] = lambda plan: 0.9
    request_bytes: Callable[[Plan, int, int], int] = whole_request_bytes  # of a GPU's KV cache: (plan, degree, tokens)
    # An option of its own that asks for a quantized KV cache, and that cache's format.
    implied_kv_cache: Callable[[Plan], tuple[str, str] | None] = lambda plan: None
    check: Callable[[Plan], None] = lambda plan: None
    check_split: Callable[[Plan, int], None]
    check_gpu: Callable[[Plan, Capability], None] = lambda plan, capability: None
    warnings: Callable[[Plan], Iterable[str]]
    # Before a calibration, asks the runtime itself, where it is installed. It takes the folder of the weights.
    preflight: Callable[[Plan, Path], None] = lambda plan, source: None

    # Its deployment.
    quantizer: Quantizer | None = None
    builds_engine: bool = False  # which is slow to make, and fits one kind of GPU and one degree of parallelism
    this_host: Callable[[], Mapping[str, str | None]] = dict  # what an engine built here is tied to
    require_builder: Callable[[], object] = lambda: None  # raises where this host cannot build that engine
    rewrites_weights: Callable[[Plan], bool] = lambda plan: False  # into files that take room beside the checkpoint
    serves_without_us: bool = False  # LMI's own handler loads the folder, which then needs no copy of this package
    key_inputs: Callable[[Plan], dict[str, Any]]  # what the folder depends on, beside the checkpoint
    deploy: Callable[[Plan, Path, Path, bool], Layout]  # (plan, checkpoint, folder to fill, with the engine)
    first_release_misbuilt: Callable[[Plan], bool] = lambda plan: False  # 0.1.0's folder would be misread
    # Why a finished folder must not be served under these properties, if so. It follows the folder's name.
    stored_fault: Callable[[Path, Mapping[str, str]], str | None] = lambda folder, properties: None

    # How it serves.
    async_only: bool = True
    formatters: frozenset[str] = frozenset()  # the hooks of model.py that it calls. Our handler calls a `handle`
    required_lines: Mapping[str, str] = field(default_factory=dict)  # so that the server hands us the untouched model
    default_lines: Mapping[str, str] = field(default_factory=dict)  # for a packed folder, unless the user has others
    load: Callable[
        [Path, dict[str, Any], ServingOptions], Awaitable[Runtime]
    ]  # (deployment, LMI's properties, options)
