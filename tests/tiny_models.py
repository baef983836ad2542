"""Random two-layer models of every family, small enough to quantize in a second."""

import json
from dataclasses import replace
from pathlib import Path

from djl_neo.formats.scheme import Scheme
from djl_neo.model import families
from djl_neo.quantize.recipe import Recipe

FAMILIES = {family.model_type: name for name, family in families.FAMILIES.items()}

_SCHEMES = {
    "fp8": ("fp8", Scheme("fp8", "tensor", None, "fp8")),
    "fp8_dynamic": ("fp8_dynamic", Scheme("fp8", "channel", None, "fp8", per_token=True)),
    "smoothquant_fp8": ("smoothquant_fp8", Scheme("fp8", "channel", None, "fp8", per_token=True)),
    "smoothquant_fp8_static": ("smoothquant_fp8", Scheme("fp8", "tensor", None, "fp8")),
    "smoothquant_int8": ("smoothquant_int8", Scheme("int8", "channel", None, "int8", per_token=True)),
    "smoothquant_int8_static": ("smoothquant_int8", Scheme("int8", "channel", None, "int8")),
    "smoothquant_int8_per_tensor": ("smoothquant_int8", Scheme("int8", "tensor", None, "int8")),
    "awq_w4a16": ("awq_w4a16", Scheme("int4", "group", 128)),
    "awq_w4a8": ("awq_w4a8", Scheme("int4", "group", 128, "fp8")),
}
RECIPES = {
    name: Recipe(method, scheme, "bfloat16", None if method.startswith("fp8") else "search")
    for name, (method, scheme) in _SCHEMES.items()
}
# Those that no TensorRT-LLM engine can hold, or that are another's scheme without its smoothing.
FURTHER_RECIPES = {
    "fp8_block": Recipe("fp8_block", Scheme("fp8", "block", 128, "fp8", per_token=True), "bfloat16", "search"),
    "int8": replace(RECIPES["smoothquant_int8"], method="int8", smoothing=None),
    "gptq": replace(RECIPES["awq_w4a16"], method="gptq_w4a16", smoothing=None),
    "awq_zero_point": replace(RECIPES["awq_w4a16"], scheme=Scheme("int4", "group", 128, zero_point=True)),
    "awq_w4a8_per_token": replace(RECIPES["awq_w4a8"], scheme=Scheme("int4", "group", 128, "fp8", per_token=True)),
    "nvfp4": Recipe("nvfp4", Scheme("nvfp4", "group", 16, "nvfp4"), "bfloat16", "search"),
    "nvfp4a16": Recipe("nvfp4a16", Scheme("nvfp4", "group", 16), "bfloat16", "search"),
    "mxfp8": Recipe("mxfp8", Scheme("mxfp8", "group", 32, "mxfp8", per_token=True), "bfloat16", "search"),
    "mxfp4": Recipe("mxfp4", Scheme("mxfp4", "group", 32), "bfloat16", "search"),
}
FURTHER_RECIPES["mixed_int"] = replace(
    RECIPES["awq_w4a16"], overrides=(("*.down_proj", RECIPES["smoothquant_int8"].scheme), ("layers.0.self_attn", None))
)
FURTHER_RECIPES["mixed_float"] = replace(FURTHER_RECIPES["nvfp4"], overrides=(("self_attn", RECIPES["fp8"].scheme),))
EVERY_RECIPE = RECIPES | FURTHER_RECIPES


def scoring_noise():
    """What a reported KL may have on top, where the products that score it are in bfloat16."""
    import torch

    from djl_neo.host.compute import choose_device

    return 1e-4 if choose_device().dtype == torch.bfloat16 else 0


def without_bfloat16(monkeypatch):
    """Has this process and those that it starts compute in float32, on any CPU."""
    monkeypatch.setattr("torch.cpu._is_avx512_bf16_supported", lambda: False)
    if "avx512_bf16" in Path("/proc/cpuinfo").read_text():
        monkeypatch.setenv("ATEN_CPU_CAPABILITY", "avx2")


def thorough(recipe):
    return replace(recipe, rounding="thorough")


_CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}[{{ message.role }}] {{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)


def make_model(folder, family="llama", dtype="bfloat16", seed=0, **config):
    """Writes a model, with norms and biases far from their initial values so that mistakes with them show."""
    import torch
    import transformers

    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    gemma = family.startswith("gemma")
    settings = {
        "architectures": [FAMILIES[family]],
        "model_type": family,
        "torch_dtype": dtype,
        "hidden_size": 256,
        "intermediate_size": 768,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "vocab_size": 320,
        "max_position_embeddings": 1024,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "hidden_act": "gelu_pytorch_tanh" if gemma else "silu",
        "tie_word_embeddings": gemma,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    settings |= {
        "mistral": {"sliding_window": None},
        "qwen3": {"head_dim": 128},
        "gemma": {"head_dim": 64},
        "gemma2": {
            "head_dim": 64,
            "query_pre_attn_scalar": 64,
            "sliding_window": 4096,
            "attn_logit_softcapping": 50.0,
            "final_logit_softcapping": 30.0,
        },
        "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    }.get(family, {})
    settings |= config
    model_class = getattr(transformers, FAMILIES[family])
    model = model_class(model_class.config_class.from_dict(json.loads(json.dumps(settings)))).requires_grad_(False)
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if "norm" in name:
            parameter.copy_((0.3 * noise).exp() - float(gemma))
        else:
            parameter.copy_(noise * (0.1 if name.endswith("bias") else 0.8 * parameter.shape[-1] ** -0.5))
    if gemma:  # its scaled and tied embedding would otherwise predict the input token, whatever the layers do
        model.model.embed_tokens.weight /= 4
    transformers.utils.logging.disable_progress_bar()
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    # As most published models have it, which is not how transformers 5 writes it.
    (folder / "config.json").write_text(json.dumps(settings, indent=2))
    (folder / "generation_config.json").write_text(json.dumps({"bos_token_id": 1, "eos_token_id": 2}))
    write_tokenizer(folder)
    return folder


def write_tokenizer(folder):
    """One token a byte, after three special ones; the model's vocabulary is padded beyond it."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    special = ["<pad>", "<s>", "</s>"]
    vocabulary = {token: number for number, token in enumerate(special + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.add_special_tokens(special)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": _CHAT_TEMPLATE}
    settings |= dict(zip(("pad_token", "bos_token", "eos_token"), special, strict=True))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def random_sequences(count, length=64, seed=0):
    import torch

    return torch.randint(3, 259, (count, length), generator=torch.Generator().manual_seed(seed))


def make_checkpoint(model, folder, recipe):
    from tests.from_ids import build_checkpoints

    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    prompts = random_sequences(4, 48, seed=2).tolist()
    build_checkpoints(Path(model), [(recipe, folder)], random_sequences(16), random_sequences(0), prompts)
    return folder


def edit_weights(folder, edit):
    """Lets `edit` change the dict of a model's tensors, and stores the result."""
    from safetensors.torch import load_file, save_file

    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def save_adapter(folder, model, targets=("q_proj", "v_proj", "o_proj", "down_proj"), **settings):
    """A random LoRA adapter of rank 8, as PEFT saves one. Returns what it adds to each weight."""
    import torch
    from safetensors.torch import save_file

    from djl_neo.model.config import read_config

    generator, tensors, added = torch.Generator().manual_seed(0), {}, {}
    for name, (rows, columns) in read_config(model).shape.linears().items():
        if name.endswith(targets):
            down, up = (torch.randn(shape, generator=generator) / 16 for shape in ((8, columns), (rows, 8)))
            tensors |= {f"base_model.model.{name}.lora_A.weight": down, f"base_model.model.{name}.lora_B.weight": up}
            added[f"{name}.weight"] = 2 * up @ down
    folder.mkdir(parents=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 8, "lora_alpha": 16, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config | settings))
    return added
