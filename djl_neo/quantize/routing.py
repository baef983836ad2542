"""What each expert saw of the calibration text, kept so that experts can be summed up and solved one at a time.

A Gram matrix for every expert at once would outweigh the layer. So the pass keeps each token's input once, with a list
of the experts that it went to, and an expert's inner activations are computed again when its turn comes.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from djl_neo.model.sites import Site, Wiring
from djl_neo.quantize.ranks import ONE_RANK, Ranks
from djl_neo.quantize.statistics import CostlyStatistics, InputStatistics, InputSummary, raise_maximum_, settled_rows

FEWEST_TOKENS = 256  # an expert with fewer is also shown this many of the tokens that the layer saw
_ROWS_AT_ONCE = 1024  # an expert holds about six times as many rows of its inner width while it runs
# In float32 the kept inputs would be as large as all the hidden states. Their rounding is lost in any sum of rows.
_KEPT_DTYPE = torch.bfloat16
_HASHED_CHANNELS = 64


def skip_product(linear: Any) -> None:
    """For a linear whose input is wanted, and whose output nothing reads."""
    width = linear.out_features
    linear.forward = lambda inputs: inputs.new_zeros(*inputs.shape[:-1], width)


class ExpertInputs:
    def __init__(
        self, layer: nn.Module, wiring: Wiring, wanted: CostlyStatistics, like: Tensor, device: torch.device
    ) -> None:
        """Starts watching the layer's experts. They compute in the type of `like`; inputs are kept where that is."""
        self._wiring, self._wanted, self._device, self._dtype = wiring, wanted, device, like.dtype
        self._experts = layer.get_submodule(f"{wiring.experts_path}")  # the rest of the layer is not needed again
        self._none = like.new_empty(0, next(site.channels for site in wiring.sites if site.routed), dtype=_KEPT_DTYPE)
        self._pending: list[tuple[int, Tensor]] = []
        self._batches: list[tuple[Tensor, dict[int, Tensor]]] = []  # distinct rows, and each expert's among them
        self._tokens = [0] * wiring.experts
        self.maxima = {site: torch.zeros(wiring.experts, site.channels, device=device) for site in wiring.expert_sites}
        self._hooks = []
        for number in range(wiring.experts):
            expert = self._experts.get_submodule(str(number))
            self._hooks.append(expert.register_forward_pre_hook(partial(self._note_rows, number)))
            for site in wiring.expert_sites if wanted.maxima else ():
                reader, maximum = self._reader(site, number), self.maxima[site][number]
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
        hashes, places = (bits * multipliers.to(bits.device)).sum(1).unique(return_inverse=True)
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
        for maximum in self.maxima.values():
            ranks.max_(maximum)
        tokens = ranks.sum_(torch.tensor(self._tokens, device=self._device)).tolist()
        return {number: count for number, count in enumerate(tokens) if count < FEWEST_TOKENS}

    def summaries(self, sample: Tensor, ranks: Ranks) -> Iterator[tuple[int, dict[Site, InputSummary]] | None]:
        """In each round, this rank's expert with its inner sites' summaries; None in a last round that has none for it.

        `sample` [rows, H] is of all the tokens, whichever experts they went to.
        """
        for first in range(0, self._wiring.experts, ranks.size):
            numbers = range(first, min(first + ranks.size, self._wiring.experts))
            own, rows = first + ranks.rank, None
            for number in numbers:
                joined = ranks.join(self._rows_of(number).to(self._device))
                rows = joined if number == own else rows
            del joined
            statistics = None if rows is None else self._observe(own, rows, sample)
            del rows  # before the factorization, which is a build's fullest moment
            for number in numbers:  # its weights are no longer needed here
                self._experts.add_module(str(number), nn.Identity())
            yield None if statistics is None else (own, {s: seen.summarize(ONE_RANK) for s, seen in statistics.items()})
            del statistics

    def _reader(self, site: Site, number: int) -> nn.Module:
        name = site.of_expert(number).readers[0]
        return self._experts.get_submodule(name.removeprefix(f"{self._wiring.experts_path}."))

    def _note_rows(self, number: int, expert: nn.Module, args: tuple[Tensor, ...]) -> None:
        if args[0].numel():
            self._pending.append((number, args[0].reshape(-1, args[0].shape[-1])))

    def _rows_of(self, number: int) -> Tensor:
        return torch.cat([self._none, *(rows[chosen[number]] for rows, chosen in self._batches if number in chosen)])

    def _observe(self, number: int, rows: Tensor, sample: Tensor) -> dict[Site, InputStatistics]:
        statistics, enough = {}, 0
        for site in self._wiring.expert_sites:
            seen = statistics[site] = InputStatistics(site.channels, (1, 1), self._wanted, self._device)
            seen.maximum.copy_(self.maxima[site][number])
            reader = self._reader(site, number)
            reader.register_forward_pre_hook(lambda _, args, seen=seen: seen.add(args[0].flatten(0, -2)))
            enough = max(enough, settled_rows(site.channels, self._wanted))
        if not statistics:
            return {}
        skip_product(reader)
        if len(rows) > enough:
            rows = rows[torch.arange(enough, device=rows.device) * len(rows) // enough]
        elif len(rows) < FEWEST_TOKENS:
            rows = torch.cat([rows, sample[:: max(1, len(sample) // FEWEST_TOKENS)][:FEWEST_TOKENS].to(rows)])
        expert = self._experts.get_submodule(str(number))
        for block in rows.split(_ROWS_AT_ONCE) if len(rows) else ():
            expert(block.to(self._dtype))
        return statistics
