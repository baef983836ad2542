"""What each expert saw of the calibration text, kept so that experts can be summed up and solved a team at a time.

A Gram matrix for every expert at once would outweigh the layer. So the pass keeps each token's input once, with a list
of the experts that it went to, and an expert's inner activations are computed again when its turn comes.
"""

from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from djl_neo.host.compute import reusable_size
from djl_neo.model.layer_graph import InputGroup, LayerGraph
from djl_neo.quantize.ranks import Ranks
from djl_neo.quantize.recipe import EXPERT_ROWS
from djl_neo.quantize.statistics import CostlyStatistics, InputSummary, raise_maximum_, settled_rows
from djl_neo.quantize.team_statistics import SAMPLE_ROWS, TeamStatistics
from djl_neo.quantize.teams import TeamedExperts, as_team, padded, team_size

FEWEST_TOKENS = 256  # an expert with fewer is also shown this many of the tokens that the layer saw
# In float32 the kept inputs would be as large as all the hidden states. Their rounding is lost in any sum of rows.
_KEPT_DTYPE = torch.bfloat16
_HASHED_CHANNELS = 64

Turn = tuple[list[int], dict[InputGroup, InputSummary]]  # a team, and the summaries of the sites inside its experts


def skip_product(linear: Any) -> None:
    """For a linear whose input is wanted, and whose output nothing reads."""
    width = linear.out_features
    linear.forward = lambda inputs: inputs.new_zeros(*inputs.shape[:-1], width)


class ExpertInputs:
    def __init__(
        self, layer: nn.Module, layer_graph: LayerGraph, wanted: CostlyStatistics, like: Tensor, device: torch.device
    ) -> None:
        """Starts watching the layer's experts. They compute in the type of `like`; inputs are kept where that is."""
        self._layer_graph, self._wanted, self._device, self._dtype = layer_graph, wanted, device, like.dtype
        self._experts: Any = layer.get_submodule(layer_graph.experts_path)  # the rest of the layer is not needed again
        self._none = like.new_empty(
            0, next(site.channels for site in layer_graph.input_groups if site.expert_linears), dtype=_KEPT_DTYPE
        )
        self._pending: list[tuple[int, Tensor]] = []
        self._batches: list[tuple[Tensor, dict[int, Tensor]]] = []  # distinct rows, and each expert's among them
        self._tokens = [0] * layer_graph.experts
        self.maxima = {
            site: torch.zeros(layer_graph.experts, site.channels, device=device) for site in layer_graph.expert_groups
        }
        self._hooks = []
        if isinstance(self._experts, TeamedExperts):
            self._experts.watcher = self._watch_team
            return
        for number, expert in enumerate(self._experts.children()):
            self._hooks.append(expert.register_forward_pre_hook(partial(self._note_rows, number)))
            for site in layer_graph.expert_groups if wanted.maxima else ():
                reader, maximum = self._reader(site, expert), self.maxima[site][number]
                hook = reader.register_forward_pre_hook(lambda _, args, top=maximum: raise_maximum_(top, args[0]))
                self._hooks.append(hook)

    def start_batch(self) -> None:
        self._pending.clear()

    def end_batch(self) -> Tensor:
        """Returns the distinct rows that experts were given. They are told by their bits, however they were routed."""
        if not self._pending:
            return self._none.to(self._dtype)
        numbers, parts = zip(*self._pending, strict=True)
        self._pending.clear()
        rows = torch.cat(parts)
        bits = rows[:, :_HASHED_CHANNELS].contiguous().view(torch.int16).long()
        multipliers = torch.randint(1 << 40, bits.shape[1:], generator=torch.Generator().manual_seed(0))
        hashes, places = (bits * multipliers.to(bits.device, non_blocking=True)).sum(1).unique(return_inverse=True)
        examples = places.new_empty(len(hashes)).scatter_(0, places, torch.arange(len(rows), device=places.device))
        chosen = places.to(self._none.device).split([len(part) for part in parts])
        rows = rows[examples]
        self._batches.append((rows.to(self._none), dict(zip(numbers, chosen, strict=True))))
        for number, part in zip(numbers, parts, strict=True):
            self._tokens[number] += len(part)
        return rows.to(self._dtype)

    def end_pass(self, ranks: Ranks) -> dict[int, int]:
        """Returns the experts that saw too little, each with its number of tokens."""
        for hook in self._hooks:
            hook.remove()
        self._experts.watcher = None
        for maximum in self.maxima.values():
            ranks.max_(maximum)
        self._tokens = ranks.sum_(torch.tensor(self._tokens, device=self._device)).tolist()
        return {number: count for number, count in enumerate(self._tokens) if count < FEWEST_TOKENS}

    def summaries(self, sample: Tensor, ranks: Ranks, in_teams: bool) -> Iterator[Turn | None]:
        """This rank's turn in each round; None in a last round that has none for it.

        `sample` [rows, H] is of all the tokens, whichever experts they went to.
        """
        teams = self._teams(team_size(list(self._experts)) if in_teams else 1, ranks)
        for first in range(0, len(teams), ranks.size):
            current, own, rows = teams[first : first + ranks.size], None, list[Tensor]()
            for rank, team in enumerate(current):  # every rank has a part of each expert's rows
                shown = [self._rows_of(number, sample, ranks) for number in team]
                if rank == ranks.rank:
                    own, rows = team, shown
                del shown
            statistics = self._observe(own, rows) if own else {}
            del rows  # before the factorization, which is a build's fullest moment
            for number in chain(*current):  # its weights are no longer needed here
                self._experts.add_module(str(number), nn.Identity())
            yield (own, {site: seen.summarize() for site, seen in statistics.items()}) if own else None
            del statistics

    def _teams(self, size: int, ranks: Ranks) -> list[list[int]]:
        """As few as give every rank some, of experts with like numbers of tokens."""
        by_load = sorted(range(len(self._tokens)), key=self._tokens.__getitem__)
        count = min(len(by_load), -(-len(by_load) // (size * ranks.size)) * ranks.size)
        return [by_load[len(by_load) * turn // count : len(by_load) * (turn + 1) // count] for turn in range(count)]

    def _reader(self, site: InputGroup, expert: nn.Module) -> nn.Module:
        return expert.get_submodule(site.of_expert(0).linears[0].removeprefix(f"{self._layer_graph.experts_path}.0."))

    def _note_rows(self, number: int, expert: nn.Module, args: tuple[Tensor, ...]) -> None:
        if args[0].numel():
            self._pending.append((number, args[0].reshape(-1, args[0].shape[-1])))

    def _watch_team(self, team: nn.Module, members: Tensor, rows: dict[int, Tensor]) -> None:
        def raise_maxima(maxima: Tensor, reader: nn.Module, args: tuple[Tensor, ...]) -> None:
            raise_maximum_(own := maxima[members], args[0])
            maxima[members] = own

        self._pending += rows.items()
        for site in self._layer_graph.expert_groups if self._wanted.maxima else ():
            self._reader(site, team).register_forward_pre_hook(partial(raise_maxima, self.maxima[site]))

    def _rows_of(self, number: int, sample: Tensor, ranks: Ranks) -> Tensor:
        """What an expert is shown: no more than is worth looking at, and no less than the fewest."""
        own = torch.cat([self._none, *(rows[chosen[number]] for rows, chosen in self._batches if number in chosen)])
        rows = ranks.join(own.to(self._device))
        enough = settled_rows(max((site.channels for site in self._layer_graph.expert_groups), default=0), self._wanted)
        if len(rows) > enough:
            return rows[torch.arange(0, enough * len(rows), len(rows), device=rows.device) // enough]
        if len(rows) < FEWEST_TOKENS:
            return torch.cat([rows, sample[:: max(1, len(sample) // FEWEST_TOKENS)][:FEWEST_TOKENS].to(rows)])
        return rows

    def _observe(self, team: list[int], shown: list[Tensor]) -> dict[InputGroup, TeamStatistics]:
        """Runs the team on each member's rows, as far as its last linear."""
        sizes = torch.tensor([team, list(map(len, shown))]).to(self._device, non_blocking=True)
        (members, counts), longest = sizes, max(map(len, shown))
        statistics = {
            site: TeamStatistics(self.maxima[site][members].squeeze(0), counts[:, None].squeeze(0), self._wanted)
            for site in self._layer_graph.expert_groups
        }
        if not statistics or not longest:
            return statistics
        rows = torch.cat(shown) if len(team) > 1 else shown[0]
        padding = padded(counts, counts.cumsum(0) - counts, reusable_size(max(longest, SAMPLE_ROWS), step=128))
        with as_team([self._experts[number] for number in team]) as module:
            inputs: dict[InputGroup, Tensor] = {}
            for site in statistics:
                reader = self._reader(site, module)
                reader.register_forward_pre_hook(lambda _, args, site=site: inputs.update({site: args[0]}))
            skip_product(reader)
            for places, real in zip(*(each.squeeze(0).split(EXPERT_ROWS, -1) for each in padding), strict=True):
                module(rows[places].to(self._dtype))
                for site, seen in statistics.items():
                    seen.add(inputs.pop(site), real)
        return statistics
