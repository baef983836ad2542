"""What rank 0 saves of a build beside its streams: the budgets' choices, its writers, and its source's digests."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from djl_neo.checkpoint.writer import CheckpointWriter
from djl_neo.host.compute import ComputeDevice
from djl_neo.model.lazy import LazyModel
from djl_neo.model.sample import Sample
from djl_neo.pipeline.originals import ModelFiles
from djl_neo.quantize.allocation import BitAllocator
from djl_neo.quantize.distributed import Ranks
from djl_neo.quantize.recipe import Recipe
from djl_neo.quantize.sensitivity import spend_budget
from djl_neo.quantize.snapshots import Snapshots
from djl_neo.quantize.tables import round_embedding


@dataclass(frozen=True)
class Unfinished:
    """A build's private folder. A later build from the same inputs gets it again, and its checkpoints' folders too."""

    folder: Path
    source: ModelFiles | None = None  # without it, nothing is saved


class BuildState:
    def __init__(
        self,
        unfinished: Unfinished,
        compute: ComputeDevice,
        recipes: Sequence[Recipe],
        samples: Sequence[Sample],
        batch_size: int | None,
    ) -> None:
        """Loads the state of an interrupted build, if that had the same arguments and read the same bytes."""
        self.folder, self._source, self._device = unfinished.folder, unfinished.source, compute.device
        text = [(sample.ids.tolist(), repr(sample.replies)) for sample in samples]
        inputs = [recipe.key() for recipe in recipes], text, batch_size
        self.snapshots = Snapshots(self.folder / "rank-0", compute, inputs, saves=self._source is not None)
        self.saved = self.snapshots.load() or {}
        if self.saved and not (self._source and self._source.has(self.saved["digests"])):
            self.snapshots.discard("the weights have changed")
        self._budgets: list[tuple[list[str], list[dict[str, Any]]]] = []
        self._writers: Sequence[CheckpointWriter] = ()

    def spend_budget(
        self, model: LazyModel, recipe: Recipe, samples: Sequence[Sample]
    ) -> tuple[Recipe, list[dict[str, Any]]]:
        """As `sensitivity.spend_budget` does, or did in the interrupted build."""
        if self.snapshots.is_resumed:
            widened, choice = self.saved["budgets"][len(self._budgets)]
        else:
            spent, choice = spend_budget(model, recipe, samples, self.snapshots.folder)
            widened = [name for name, _ in spent.overrides[len(recipe.overrides) :]]
        self._budgets.append((widened, choice))
        return BitAllocator(model.graph.shape, recipe).spent_on(widened), choice

    def start_writers(self, writers: Sequence[CheckpointWriter]) -> None:
        """Puts each where the saved state has it, or else before the first layer."""
        self._writers = writers
        if self.snapshots.is_resumed:
            try:
                for writer, state in zip(writers, self.saved["writers"], strict=True):
                    writer.load_state_dict(state)
                return
            except (OSError, ValueError):
                self.snapshots.discard("the layers that it wrote are damaged")
        for writer in writers:
            writer.load_state_dict(None)
            writer.copy_outside_layers()
            if writer.recipe.embedding:
                writer.write_table("embedding", round_embedding(writer.source, writer.recipe, self._device))

    def agree(self, ranks: Ranks) -> bool:
        """Whether the build is resumed, which takes every rank's part."""
        was_resumed = self.snapshots.is_resumed
        self.snapshots.agree(ranks)
        if was_resumed and not self.snapshots.is_resumed:
            self.start_writers(self._writers)
        return self.snapshots.is_resumed

    def state_dict(self) -> dict[str, Any]:
        assert self._source
        writers = [writer.state_dict() for writer in self._writers]
        return {"budgets": self._budgets, "writers": writers, "digests": self._source.read_so_far()}
