"""Reading rank files, and damaging them in the ways that TensorRT-LLM would load without a word."""

from safetensors.torch import load, save_file


def read_ranks(folder):
    return [load(path.read_bytes()) for path in sorted(folder.glob("rank*.safetensors"))]


def distance(logits, expected):
    return float((logits - expected).norm() / expected.norm())


def rewrite(folder, change):
    """`change` maps a name and a tensor to a new pair."""
    for rank, tensors in enumerate(read_ranks(folder)):
        save_file(dict(change(*item) for item in tensors.items()), folder / f"rank{rank}.safetensors")


def swap_fc_and_gate(folder):
    def swap(name, tensor):
        return name.replace(".fc.", ".was.").replace(".gate.", ".fc.").replace(".was.", ".gate."), tensor

    rewrite(folder, swap)


def swap_nibbles(folder):
    rewrite(folder, lambda name, t: (name, t if t.is_floating_point() else (t << 4) | (t >> 4 & 15)))
