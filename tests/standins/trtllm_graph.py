"""A stand-in for TensorRT-LLM's graph: a float32 forward pass that reads rank files and their config, and nothing else.

It shares no code with djl_neo. As the real loader does, it lets the config decide which tensors each rank must
hold and in what shape. Unlike the real loader it also insists on their dtypes, and `unread()` names stray ones.
`tests/runtimes/trtllm/test_modelopt.py` proves it on files that NVIDIA's exporter wrote.
"""

import json
import math
from fnmatch import fnmatchcase
from pathlib import Path

import torch
from safetensors.torch import load
from torch.nn import functional

FP8 = torch.float8_e4m3fn
SQ_PLUGIN = "W8A8_SQ_PER_CHANNEL_PER_TOKEN_PLUGIN"
ROWWISE = "FP8_PER_CHANNEL_PER_TOKEN"
ACTIVATIONS = {"silu": torch.nn.SiLU(), "gelu": torch.nn.GELU("tanh"), "gelu_pytorch_tanh": torch.nn.GELU("tanh")}


def rounded(x, scale, dtype):
    if dtype == FP8:
        return (x / scale).clamp(-448, 448).to(FP8).float() * scale
    return (x / scale).round().clamp(-128, 127) * scale


def unpack(packed):
    """[..., N/2, K] to [..., N, K]: the low nibble is the even row, in two's complement."""
    nibbles = torch.stack([packed.int() & 15, packed.int() >> 4 & 15], dim=-2)
    return torch.where(nibbles > 7, nibbles - 16, nibbles).flatten(-3, -2).float()


def swiglu(x):
    linear, activated = x.chunk(2, dim=-1)
    return linear * functional.silu(activated)


class Graph:
    """`folder` holds rank files, or the engines of the stand-in builder. `windows` is `max_attention_window`."""

    def __init__(self, folder, round_activations=False, windows=None):
        config = json.loads((Path(folder) / "config.json").read_text())
        suffix = "engine" if "pretrained_config" in config else "safetensors"
        self.config = config = config.get("pretrained_config", config)
        self.tp, self.pp = config["mapping"]["tp_size"], config["mapping"]["pp_size"]
        assert config["mapping"]["world_size"] == self.tp * self.pp
        self.files = [load((Path(folder) / f"rank{rank}.{suffix}").read_bytes()) for rank in range(self.tp * self.pp)]
        self.read = set()
        self.dtype = getattr(torch, config["dtype"])
        self.quantization = config["quantization"]
        self.round_activations, self.windows = round_activations, windows
        self.hidden, self.head_size = config["hidden_size"], config["head_size"]
        self.gemma = config["architecture"].startswith("Gemma")
        self.gemma2 = config["architecture"] == "Gemma2ForCausalLM"

    def unread(self):
        return {name for rank, file in enumerate(self.files) for name in file if (rank, name) not in self.read}

    def tensor(self, rank, name, shape, dtype=None):
        tensor = self.files[rank][name]
        assert (list(tensor.shape), tensor.dtype) == (list(shape), dtype or self.dtype), (name, tensor.shape)
        self.read.add((rank, name))
        return tensor.float()

    def algorithm(self, module):
        """The loader swaps single linears, except for experts and the per-token plugins, which replace the block."""
        algorithm, globs = self.quantization["quant_algo"], self.quantization.get("exclude_modules")
        if algorithm == SQ_PLUGIN or globs is None:
            return algorithm
        if algorithm != ROWWISE:  # a list replaces the defaults
            assert any(fnmatchcase("lm_head", glob) for glob in globs)
        if algorithm == ROWWISE or (self.config.get("moe") and ".mlp." in module):
            module = module.rpartition(".")[0]
        return None if any(fnmatchcase(module, glob) for glob in globs) else algorithm

    def project(self, x, rank, name, rows, experts=0, expert=0):
        """x [T, K] times one rank's share [rows, K] of a linear, or of one of its experts."""
        algorithm, columns = self.algorithm(name), x.shape[-1]

        def shared(leaf, shape, dtype=torch.float32):
            return self.tensor(rank, f"{name}.{leaf}", shape, dtype)

        def own(leaf, shape, dtype=torch.float32):
            return shared(leaf, [experts, *shape], dtype)[expert] if experts else shared(leaf, shape, dtype)

        scale, dtype = None, None
        if algorithm is None:
            weight = own("weight", [rows, columns], self.dtype)
        elif algorithm == "FP8":
            weight = own("weight", [rows, columns], FP8) * own("weights_scaling_factor", [1])
            scale, dtype = shared("activation_scaling_factor", [1]), FP8
        elif algorithm == ROWWISE:
            weight = own("weight", [rows, columns], FP8) * own("per_channel_scale", [rows])[:, None]
            scale, dtype = x.abs().amax(-1, keepdim=True) / 448, FP8
        elif algorithm == "W8A8_SQ_PER_CHANNEL":
            weight = own("weight", [rows, columns], torch.int8) * own("weights_scaling_factor", [rows])[:, None]
            x = x * own("prequant_scaling_factor", [columns], self.dtype)
            scale, dtype = shared("activation_scaling_factor", [1]), torch.int8
        elif algorithm == SQ_PLUGIN:
            weight = own("weight", [rows, columns], torch.int8) * own("per_channel_scale", [1, rows]).T
            if name.endswith(("dense", "proj")):
                x = x / own("smoother", [1, columns])
            scale, dtype = x.abs().amax(-1, keepdim=True) / 127, torch.int8
        else:
            assert algorithm in ("W4A16_AWQ", "W4A8_AWQ")
            assert self.quantization["pre_quant_scale"] and not self.quantization["has_zero_point"]
            group = self.quantization["group_size"]
            scales = own("weights_scaling_factor", [rows, columns // group]).repeat_interleave(group, dim=1)
            weight = unpack(own("weight", [rows // 2, columns], torch.int8)) * scales
            shape = [experts, columns] if experts else [columns]
            x = x * shared("prequant_scaling_factor", shape, self.dtype).reshape(-1, columns)[0]
            if algorithm == "W4A8_AWQ":
                scale, dtype, second = (
                    shared("activation_scaling_factor", [1]),
                    FP8,
                    own("weights_scaling_factor_2", [1]),
                )
                weight = rounded(weight, second, FP8) if self.round_activations else weight
        if self.round_activations and dtype:
            x = rounded(x, scale, dtype)
        return x @ weight.T

    def column(self, x, rank, name, rows, bias):
        return self.project(x, rank, name, rows) + (self.tensor(rank, f"{name}.bias", [rows]) if bias else 0)

    def row(self, shares, ranks, name, bias):
        total = sum(self.project(x, rank, name, self.hidden) for x, rank in zip(shares, ranks, strict=True))
        return total + (self.copied(ranks, f"{name}.bias", [self.hidden]) if bias else 0)

    def copied(self, ranks, name, shape, dtype=None):
        first, *others = (self.tensor(rank, name, shape, dtype) for rank in ranks)
        assert all(torch.equal(first, other) for other in others), name
        return first

    def norm(self, x, ranks, name):
        if self.quantization["quant_algo"] == SQ_PLUGIN and not name.endswith("ln_f"):
            assert self.copied(ranks, f"{name}.scale_to_int", [1], torch.float32) == 1
        x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.config["norm_epsilon"])
        return x * self.copied(ranks, f"{name}.weight", x.shape[-1:])

    def rotate(self, x):
        """x [heads, T, D], rotated in halves as GPT-NeoX does."""
        config, gain = self.config, 1.0
        width = int(self.head_size * config.get("rotary_pct", 1.0))
        frequencies = config["rotary_base"] ** -(torch.arange(0, width, 2) / width)
        scaling = config.get("rotary_scaling") or {}
        kind = scaling.get("type", scaling.get("rope_type"))
        if config["position_embedding_type"] == "long_rope":
            original = config["original_max_position_embeddings"]
            length = "long" if x.shape[1] > original else "short"
            frequencies = frequencies / torch.tensor(config[f"longrope_scaling_{length}_factors"])
            gain = math.sqrt(1 + math.log(config["max_position_embeddings"] / original) / math.log(original))
        elif kind == "linear":
            frequencies = frequencies / scaling["factor"]
        elif kind == "llama3":
            turns = scaling["original_max_position_embeddings"] * frequencies / (2 * math.pi)
            low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
            kept = ((turns - low) / (high - low)).clamp(0, 1)
            frequencies = frequencies * (kept + (1 - kept) / scaling["factor"])
        else:
            assert (config["position_embedding_type"], kind) == ("rope_gpt_neox", None)
        angles = torch.arange(x.shape[1])[:, None] * frequencies
        cos, sin = angles.cos() * gain, angles.sin() * gain
        first, second = x[..., :width].chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, x[..., width:]], dim=-1)

    def attention(self, x, ranks, name, window):
        config, size, length = self.config, self.head_size, len(x)
        heads, kv_heads = config["num_attention_heads"] // self.tp, -(-config["num_key_value_heads"] // self.tp)
        qwen = config["architecture"].startswith("Qwen")
        bias = config.get("attn_bias", qwen)
        distance = torch.arange(length)[:, None] - torch.arange(length)
        hidden = (distance < 0) | (distance >= window)
        shares = []
        for rank in ranks:
            qkv = self.column(x, rank, f"{name}.qkv", (heads + 2 * kv_heads) * size, bias)
            q, k, v = qkv.view(length, -1, size).transpose(0, 1).split([heads, kv_heads, kv_heads])
            if qwen and config["qwen_type"] == "qwen3":
                assert heads != kv_heads, "TensorRT-LLM would take q, k and v to alternate by head"
                q, k = self.norm(q, ranks, f"{name}.q_layernorm"), self.norm(k, ranks, f"{name}.k_layernorm")
            q, k = self.rotate(q), self.rotate(k)
            if cache := self.quantization["kv_cache_quant_algo"]:
                scale = self.copied(ranks, f"{name}.kv_cache_scaling_factor", [1], torch.float32)
                if self.round_activations:
                    k, v = (rounded(part, scale, {"FP8": FP8, "INT8": torch.int8}[cache]) for part in (k, v))
            k, v = (part.repeat_interleave(heads // kv_heads, dim=0) for part in (k, v))
            scores = q @ k.mT / math.sqrt(config["query_pre_attn_scalar"] if self.gemma2 else size)
            if self.gemma2 and (cap := config["attn_logit_softcapping"]):
                scores = cap * torch.tanh(scores / cap)
            shares.append((scores.masked_fill(hidden, -math.inf).softmax(-1) @ v).transpose(0, 1).flatten(1))
        return self.row(shares, ranks, f"{name}.dense", bias and not qwen)

    def mlp(self, x, ranks, name):
        config = self.config
        width, bias = config["intermediate_size"] // self.tp, config.get("mlp_bias", False)
        if config.get("moe"):
            return self.experts(x, ranks, name, width)
        if config["architecture"] == "Phi3ForCausalLM":
            assert config["hidden_act"] == "swiglu"
            shares = [swiglu(self.column(x, rank, f"{name}.fc", 2 * width, bias)) for rank in ranks]
        else:
            activate = ACTIVATIONS[config["hidden_act"]]
            shares = [
                activate(self.column(x, rank, f"{name}.fc", width, bias))
                * self.column(x, rank, f"{name}.gate", width, bias)
                for rank in ranks
            ]
        return self.row(shares, ranks, f"{name}.proj", bias)

    def experts(self, x, ranks, name, width):
        moe, mapping = self.config["moe"], self.config["mapping"]
        assert (self.config["hidden_act"], moe["normalization_mode"]) == ("swiglu", 1)
        assert (mapping["moe_tp_size"], mapping["moe_ep_size"]) == (self.tp, 1)
        count = moe["num_experts"]
        router = self.copied(ranks, f"{name}.router.weight", [count, self.hidden], torch.float32)
        scores, chosen = (x @ router.T).topk(moe["top_k"])
        shares = torch.zeros(len(x), count).scatter(1, chosen, scores.softmax(-1))
        total = 0
        for expert in range(count):
            for rank in ranks:
                inner = swiglu(self.project(x, rank, f"{name}.fc", 2 * width, count, expert))
                total += shares[:, expert, None] * self.project(inner, rank, f"{name}.proj", self.hidden, count, expert)
        return total

    def table(self, ranks, name, split):
        vocabulary = self.config["vocab_size"]
        if not split:
            return self.copied(ranks, name, [vocabulary, self.hidden])
        shape = [-(-vocabulary // self.tp), self.hidden]
        return torch.cat([self.tensor(rank, name, shape) for rank in ranks])[:vocabulary]

    def logits(self, ids):
        """ids [T] to logits [T, vocabulary]."""
        config = self.config
        stages = [range(stage * self.tp, (stage + 1) * self.tp) for stage in range(self.pp)]
        split = self.tp > 1 if self.gemma else config.get("use_parallel_embedding", False)
        embedding = self.table(stages[0], "transformer.vocab_embedding.weight", split)
        x = embedding[torch.as_tensor(ids)] * (math.sqrt(self.hidden) if self.gemma else 1)
        windows = self.windows or [len(x)]
        for index in range(config["num_hidden_layers"]):
            stage, local = divmod(index, config["num_hidden_layers"] // self.pp)
            ranks, layer = stages[stage], f"transformer.layers.{local}"
            normed = self.norm(x, ranks, f"{layer}.input_layernorm")
            attended = self.attention(normed, ranks, f"{layer}.attention", windows[index % len(windows)])
            if self.gemma2:
                x = x + self.norm(attended, ranks, f"{layer}.post_layernorm")
                mixed = self.mlp(self.norm(x, ranks, f"{layer}.pre_feedforward_layernorm"), ranks, f"{layer}.mlp")
                x = x + self.norm(mixed, ranks, f"{layer}.post_feedforward_layernorm")
            else:
                x = x + attended
                x = x + self.mlp(self.norm(x, ranks, f"{layer}.post_layernorm"), ranks, f"{layer}.mlp")
        # Only a rank that holds the embedding may go without a head.
        tied = self.pp == 1 and "lm_head.weight" not in self.files[-1]
        head = embedding if tied else self.table(stages[-1], "lm_head.weight", split=True)
        logits = self.norm(x, stages[-1], "transformer.ln_f") @ head.T
        cap = config["final_logit_softcapping"] if self.gemma2 else None
        return cap * torch.tanh(logits / cap) if cap else logits
