"""Lists the options that are flags of `trtllm-build`, by the kind of value that each takes."""

_DTYPES = ("auto", "float16", "bfloat16", "float32", "disable")

FEATURES = (
    "context_fmha",
    "multiple_profiles",
    "pp_reduce_scatter",
    "reduce_fusion",
    "remove_input_padding",
    "streamingllm",
    "use_fp8_context_fmha",
    "use_fused_mlp",
    "use_paged_context_fmha",
    "user_buffer",
)
SWITCHES = (
    "fast_build",
    "gather_all_token_logits",
    "gather_context_logits",
    "gather_generation_logits",
    "monitor_memory",
    "weight_sparsity",
    "weight_streaming",
)
NUMBERS = (
    "gpus_per_node",
    "max_beam_width",
    "max_draft_len",
    "max_prompt_embedding_table_size",
    "opt_num_tokens",
    "tokens_per_block",
    "workers",
)
CHOICES = {
    "fp8_rowwise_gemm_plugin": _DTYPES,
    "gemm_allreduce_plugin": ("float16", "bfloat16", "disable"),
    "gemm_plugin": (*_DTYPES, "fp8"),
    "gemm_swiglu_plugin": ("fp8", "disable"),
    "gpt_attention_plugin": _DTYPES,
    "kv_cache_type": ("paged", "continuous", "disabled"),
    "log_level": ("internal_error", "error", "warning", "info", "verbose", "debug"),
    "low_latency_gemm_plugin": ("fp8", "disable"),
    "low_latency_gemm_swiglu_plugin": ("fp8", "disable"),
    "moe_plugin": _DTYPES,
    "nccl_plugin": _DTYPES,
    "profiling_verbosity": ("layer_names_only", "detailed", "none"),
    "speculative_decoding_mode": ("draft_tokens_external", "lookahead_decoding"),
}
PATHS = ("input_timing_cache", "output_timing_cache")
ALIASES = {"num_engine_workers": "workers", "max_multimodal_len": "max_prompt_embedding_table_size"}
OF_THE_CLUSTER = ("gpus_per_node", "cluster_key")

NAMES = frozenset({*FEATURES, *SWITCHES, *NUMBERS, *CHOICES, *PATHS, *ALIASES, *OF_THE_CLUSTER})

# Flags that the builder has or had, and why each cannot be given.
REFUSED = {
    **dict.fromkeys(
        ("checkpoint_dir", "output_dir", "model_config", "build_config", "model_cls_file", "model_cls_name"),
        "djl_neo chooses what trtllm-build reads and writes, and `djl-neo build --no-engine` prints its command",
    ),
    **dict.fromkeys(("dry_run", "strip_plan"), "the result would be no engine that can serve"),
    **dict.fromkeys(
        ("lora_dir", "lora_plugin", "dora_plugin"), "LMI's TensorRT-LLM handler has no way to select an adapter"
    ),
    "auto_parallel": "the engine is split by option.tensor_parallel_degree and option.pipeline_parallel_degree",
    "paged_kv_cache": "trtllm-build has replaced it with kv_cache_type, which is paged by default",
    **dict.fromkeys(("builder_opt", "enable_xqa", "strongly_typed"), "trtllm-build no longer has this flag"),
}
