"""Any model folder as linears and tensors: our checkpoint, another tool's compressed-tensors one, or a plain model."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from torch import Tensor

from djl_neo.checkpoint.schema import stored_schemes
from djl_neo.errors import InputError
from djl_neo.formats.compressed_tensors import LEAVES, decode
from djl_neo.formats.linear import StoredLayer, StoredLinear
from djl_neo.model.config import read_config
from djl_neo.model.files import MERGE_IT, adapter_files
from djl_neo.model.graph import Layer
from djl_neo.model.lazy import LazyModel
from djl_neo.model.origins import Origin
from djl_neo.model.shape import Role
from djl_neo.model.tables import QuantizedTable
from djl_neo.model.weights import Weights


class Checkpoint:
    """Names are the stored ones, but for those within a layer."""

    def __init__(self, folder: Path, trust_remote_code: bool = False) -> None:
        self.folder = folder
        self.config = read_config(folder, trust_remote_code)
        self.schemes = stored_schemes(self.config)
        self.scheme = self.schemes.main if self.schemes else None
        if adapter_files(folder) and self.schemes:
            raise InputError(f"The adapter in {folder} cannot be merged into quantized weights; {MERGE_IT}")
        self.weights: Weights = self.model.weights if adapter_files(folder) else Weights(folder)

    @cached_property
    def model(self) -> LazyModel:
        model = LazyModel(self.folder, self.config.trust_remote_code)
        return model.with_tables(dict(self._quantized_tables(model)))

    def _quantized_tables(self, model: LazyModel) -> Iterator[tuple[Role, QuantizedTable]]:
        """One in a scheme that only another tool writes is left to `model`, which dequantizes it whole."""
        for role, table in model.graph.tables.items() if self.schemes else ():
            scheme = self.schemes and self.schemes.of_table(role, *table.names)
            if scheme and QuantizedTable.takes(scheme) and f"{table.stored}.weight_scale" in self:
                yield role, QuantizedTable(table.stored, scheme, partial(Weights, self.folder))

    def __contains__(self, name: str) -> bool:
        return name in self.weights

    def tensor(self, name: str) -> Tensor:
        return self.weights.read(name)

    def linear(self, name: str, transposed: bool = False) -> StoredLinear:
        """The linear called `name`, such as `model.layers.0.mlp.up_proj` or `lm_head`."""
        tensors = {leaf: self.tensor(f"{name}.{leaf}") for leaf in LEAVES if f"{name}.{leaf}" in self}
        if self.schemes is None or "weight_packed" not in tensors:
            weight = tensors["weight"] if "weight" in tensors else self.tensor(f"{name}.weight")  # which says why not
            tensors["weight"] = weight.T.contiguous() if transposed else weight
        if self.schemes is None or not tensors.keys() & {"weight_scale", "weight_packed"}:
            return _plain(StoredLinear(tensors["weight"], bias=tensors.get("bias")), name, self.folder)
        scheme = self.schemes.of(name) if self.schemes.mixed else self.schemes.main
        if scheme is None:
            raise InputError(
                f"{name} in {self.folder} is quantized, but config.json gives it no scheme; export it again."
            )
        try:
            return decode(tensors, scheme)
        except (KeyError, ValueError) as error:
            fault = f"it has no {error.args[0]}" if isinstance(error, KeyError) else error
            raise InputError(
                f"{name} in {self.folder} does not hold {scheme}, as config.json says: {fault}. Export the model again."
            ) from None

    def quantized(self, origin: Origin) -> StoredLinear | None:
        """The linear whose weight this is, if it is stored with a scale."""
        if self.scheme is None or f"{origin.name}_scale" not in self:
            return None
        return self.linear(str(origin.name).removesuffix(".weight"), origin.transposed)

    def layer(self, layer: Layer) -> StoredLayer:
        names = self.model.graph.linears(layer)
        quantized = {name: found for name in names if (found := self.quantized(layer.origins[f"{name}.weight"]))}
        others = {name: origin for name, origin in layer.origins.items() if name.rpartition(".")[0] not in quantized}
        plain = StoredLayer.unquantized(dict(self.model.read(others.items())), [n for n in names if n not in quantized])
        linears = {name: _plain(each, layer.stored_name(name), self.folder) for name, each in plain.linears.items()}
        scales = self.kv_scales(layer.stored_attention) if layer.attention else None
        return replace(plain, linears=linears | quantized, kv_scales=scales)

    def kv_scales(self, attention: str) -> tuple[Tensor, Tensor] | None:
        """The scales of an attention module's K and V, each float32 [1], if the cache is quantized."""
        if self.scheme is None or self.scheme.kv_cache is None:
            return None
        return self._scalar(f"{attention}.k_scale"), self._scalar(f"{attention}.v_scale")

    def _scalar(self, name: str) -> Tensor:
        return self.tensor(name).float().reshape(1)


def _plain(linear: StoredLinear, name: str, folder: Path) -> StoredLinear:
    if linear.weight.element_size() == 1:
        raise InputError(f"{name} in {folder} is quantized but has no scale; export the model again.")
    return linear
