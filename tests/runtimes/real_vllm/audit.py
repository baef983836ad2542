"""Follows each stored tensor through vLLM's loader, which passes over unknown names in a quantized model silently."""

import re

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# Every attention has these, and they keep their defaults unless the KV cache is quantized.
# The experts' shapes are only room for a stored tensor, which no kernel reads, and their order of groups is
# for checkpoints that reorder them.
_OPTIONAL = re.compile(r"\.([qkv]_(scale|zero_point)|w(13|2)_(weight_shape|weight_g_idx|g_idx_sort_indices))$")


class Audit(TorchDispatchMode):
    """Whatever an operation returns or writes to is taken to hold the stored tensors that its arguments hold."""

    def __init__(self):
        super().__init__()
        self.stored, self._in_fp8 = set(), set()
        self._held = {}  # by a storage's address: the names, and a tensor that keeps the address from being used again

    def follow(self, weights):
        for name, tensor in weights:
            tensor = tensor.clone()
            self.stored.add(name)
            if name.endswith(".weight") and tensor.dtype == torch.float8_e4m3fn:
                self._in_fp8.add(name)
            self._held[_address(tensor)] = {name}, tensor
            yield name, tensor

    def names_in(self, tensor):
        return self._held.get(_address(tensor), (set(),))[0]

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        if names := set().union(*map(self.names_in, _tensors((args, kwargs)))):
            for tensor in _tensors(result):
                self._held[_address(tensor)] = names | self.names_in(tensor), tensor
        return result

    def findings(self, model):
        """The stored tensors that reached no parameter, and the parameters that none reached."""
        parameters = {name: tensor for name, tensor in model.named_parameters() if tensor.numel()}
        loaded = set().union(*map(self.names_in, [*parameters.values(), *model.buffers()]))
        # Codes that reach only a wider parameter were taken for weights.
        loaded -= self._in_fp8.difference(*(self.names_in(each) for each in parameters.values() if each.itemsize == 1))
        empty = [
            name for name, tensor in parameters.items() if not self.names_in(tensor) and not _OPTIONAL.search(name)
        ]
        return {"unused": sorted(self.stored - loaded), "unloaded": empty}


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor) and leaf.numel()]


def _address(tensor):
    return tensor.untyped_storage().data_ptr()
