"""Lists the options that others read: the server, LMI's handlers, vLLM and the user's code. Names lack `option.`."""

import ast
import re
import sys
from pathlib import Path


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The server, its Python worker and its partition script. Its worker counts and memory may follow `gpu.` or `cpu.`.
SERVER = _names("""
    adapters async_mode backend batch_size batchifier cluster_size enable_venv engine entryPoint env handler
    job_queue_size load_on_devices log_level log_request_metric maxWorkers max_batch_delay max_dynamic_batch_size
    max_idle_time max_output_size metric_dimension minWorkers modelName model_loading_timeout mpi_mode parallel_loading
    partition_handler predict_timeout pythonExecutable required_memory_mb reserved_memory_mb retry_threshold
    rolling_batch save_mp_checkpoint_path translator translatorFactory upload_checkpoints_s3url use_passive_workers
""")

# LMI's handlers for rolling batches and for transformers, which never run here.
OTHER_HANDLERS = _names("""
    bedrock_compat device_map disable_flash_attn enable_streaming low_cpu_mem_usage output_formatter tgi_compat
    waiting_steps
""")

# LMI's TensorRT-LLM handler, beside the flags of trtllm-build.
TRTLLM_HANDLER = _names("""
    auto_parallel auto_parallel_world_size context_parallel_size cross_kv_cache_fraction embedding_parallel_mode
    enable_attention_dp enable_build_cache enable_chunked_prefill event_buffer_max_size guided_decoding_backend
    host_cache_size iter_stats_max_iterations load_format max_attention_window max_tokens moe_expert_parallel_size
    moe_tensor_parallel_size normalize_log_probs onboard_blocks request_stats_max_iterations
    secondary_offload_min_priority sink_token_length skip_tokenizer_init tokenizer tokenizer_mode tokenizer_revision
""")

VLLM_HANDLER = _names("""
    chat_template chat_template_content_format cpu_offload_gb_per_gpu enable_auto_tool_choice enable_reasoning
    enable_stateful_sessions lmcache_auto_config lmcache_config_file long_lora_scaling_factors
    max_rolling_batch_prefill_tokens normalize sessions_expiration sessions_path sessions_s3url task tool_call_parser
""")

# That handler passes on the fields of vLLM's EngineArgs. These are version 0.32's, and those that it has dropped.
VLLM_ENGINE = _names("""
    additional_config aggregate_engine_logging all2all_backend allow_deprecated_quantization allowed_local_media_path
    allowed_media_domains async_scheduling attention_backend attention_config aux_output_config block_size
    calculate_kv_scales code_revision collect_detailed_traces compilation_config config_format convert
    cp_kv_cache_interleave_size cpu_distributed_timeout_seconds cpu_offload_gb cpu_offload_params cuda_graph_sizes
    cudagraph_capture_sizes cudagraph_metrics custom_histogram_buckets data_parallel_address data_parallel_backend
    data_parallel_external_lb data_parallel_hybrid_lb data_parallel_multi_port_external_lb data_parallel_rank
    data_parallel_rpc_port data_parallel_size data_parallel_size_local data_parallel_start_rank
    dbo_decode_token_threshold dbo_prefill_token_threshold dcp_comm_backend dcp_kv_cache_interleave_size dcp_q_replicate
    decode_context_parallel_size default_mm_loras device_ids diffusion_config disable_async_output_proc
    disable_cascade_attn disable_chunked_mm_input disable_custom_all_reduce disable_hybrid_kv_cache_manager
    disable_log_stats disable_mm_preprocessor_cache disable_nccl_for_dp_synchronization disable_sliding_window
    distributed_executor_backend distributed_timeout_seconds download_dir dp_sync_interval dtype ec_manager_config
    ec_transfer_config elastic_ep_max_dp_size enable_batch_sharded_sampling enable_chunked_prefill
    enable_cumem_allocator enable_dbo enable_elastic_ep enable_ep_weight_filter enable_eplb enable_expert_parallel
    enable_fault_tolerance enable_flashinfer_autotune enable_hc_sp enable_layerwise_nvtx_tracing
    enable_logging_iteration_details enable_lora enable_lora_bias enable_mamba_cache_stochastic_rounding
    enable_mamba_shared_prefix_checkpoint enable_mfu_metrics enable_mixed_moe_lora_format enable_mm_embeds
    enable_mm_processor_stats enable_moe_shared_loras enable_multimodal_encoder_data_parallel enable_nccl_comm_suspend
    enable_prefix_caching enable_prompt_adapter enable_prompt_embeds enable_return_routed_experts
    enable_shm_tensor_arena enable_sleep_mode enable_tower_connector_lora enable_trace_replay enforce_eager
    engram_config eplb_config eplb_log_balancedness eplb_step_interval eplb_window_size expert_placement_strategy
    fail_on_environ_validation fault_tolerance_config fully_sharded_loras gdn_prefill_backend generation_config
    gpu_memory_utilization guided_decoding_backend guided_decoding_disable_additional_properties
    guided_decoding_disable_any_whitespace guided_decoding_disable_fallback hf_config_path hf_overrides hf_token
    ignore_patterns interleave_mm_strings io_processor_plugin ir_op_priority jit_monitor_mode jit_monitor_verbose
    kda_decode_backend kda_prefill_backend kernel_config kv_cache_dtype kv_cache_dtype_skip_layers kv_cache_memory_bytes
    kv_cache_metrics kv_cache_metrics_sample kv_events_config kv_offloading_backend kv_offloading_size
    kv_sharing_fast_prefill kv_transfer_config language_model_only limit_mm_per_prompt linear_backend load_format
    log_config_file log_level logging_config logits_processor_pattern logits_processors logprobs_mode
    long_prefill_token_threshold long_prefill_token_threshold_adaptive lora_dtype lora_extra_vocab_size
    lora_target_modules mamba_backend mamba_block_size mamba_cache_dtype mamba_cache_mode mamba_cache_philox_rounds
    mamba_config mamba_ssm_cache_dtype mamba_ssu_algorithm master_addr master_port max_cpu_loras
    max_cudagraph_capture_size max_logprobs max_long_partial_prefills max_lora_cls_labels max_lora_rank max_loras
    max_model_len max_num_active_seqs max_num_batched_tokens max_num_partial_prefills max_num_queued_reqs
    max_num_queued_tokens max_num_scheduled_tokens max_num_seqs max_parallel_loading_workers max_prompt_adapter_token
    max_prompt_adapters max_seq_len_to_capture media_io_kwargs mm_device_do_normalize mm_encoder_attn_backend
    mm_encoder_attn_dtype mm_encoder_fp8_scale_path mm_encoder_fp8_scale_save_margin mm_encoder_fp8_scale_save_path
    mm_encoder_only mm_encoder_tp_mode mm_hasher_algorithm mm_ipc_gpu_memory_gb mm_processor_cache_gb
    mm_processor_cache_type mm_processor_device mm_processor_kwargs mm_shm_cache_max_object_size_mb mm_tensor_ipc model
    model_class_overrides model_impl model_loader_extra_config model_weights moe_backend multi_step_stream_outputs
    nnodes node_rank num_gpu_blocks_override num_lookahead_slots num_redundant_experts num_scheduler_steps numa_bind
    numa_bind_cpus numa_bind_nodes offload_backend offload_group_size offload_num_in_group offload_params
    offload_prefetch_step optimization_level otlp_traces_endpoint override_attention_dtype override_generation_config
    override_pooler_config per_request_spec_decode_metrics performance_mode pipeline_parallel_size pooler_config
    preemption_mode prefill_context_parallel_size prefill_schedule_interval prefix_cache_retention_interval
    prefix_caching_hash_algo prefix_match_unit profiler_config pt_load_map_location qlora_adapter_name_or_path
    quantization quantization_config ray_workers_use_nsight reasoning_config reasoning_parser reasoning_parser_plugin
    renderer_num_workers replayssm_buffer_len return_sampling_mask revision rope_scaling rope_theta runner
    safetensors_load_strategy safetensors_prefetch_block_size safetensors_prefetch_num_threads scheduler_cls
    scheduler_delay_factor scheduler_reserve_full_isl scheduling_policy seed served_model_name
    show_hidden_metrics_for_version shutdown_timeout skip_mm_profiling skip_tokenizer_init sleep_mode_offload_cudagraph
    sleep_preserve_parameter_names sparse_indexer_topk_backend spec_method spec_model spec_tokens specialize_active_lora
    speculative_config stream_interval structured_outputs_config swa_bounded_replay swap_space tensor_parallel_size
    tokenizer tokenizer_mode tokenizer_pool_extra_config tokenizer_pool_size tokenizer_pool_type tokenizer_revision
    tokens_only trust_remote_code ubatch_size use_fp64_gumbel use_replayssm use_tqdm_on_load use_v2_block_manager
    video_pruning_method video_pruning_rate watermark watermark_config weight_transfer_config worker_cls
    worker_extension_cls
""")

# Options that change what a client gets, and not only how fast, each with the values that change nothing.
SHAPE_REPLIES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("bedrock_compat", "enable_auto_tool_choice", "enable_reasoning", "tgi_compat"), ("false",)),
    **dict.fromkeys(("hf_overrides", "override_generation_config", "rope_scaling"), ("{}",)),
    **dict.fromkeys(("convert", "generation_config", "runner", "task"), ("auto", "generate", "text-generation")),
    **dict.fromkeys(("chat_template", "hf_config_path", "logits_processors", "model", "rope_theta", "tokenizer"), ()),
    **dict.fromkeys(("reasoning_parser", "tool_call_parser", "watermark_config"), ()),
    "logprobs_mode": ("raw_logprobs",),
    "output_formatter": ("json", "jsonlines"),
}


def installed_vllm_arguments() -> frozenset[str]:
    """The installed vLLM's EngineArgs, if any. They are read from its source, since importing it takes seconds."""
    source = next(filter(Path.is_file, (Path(folder, "vllm/engine/arg_utils.py") for folder in sys.path)), None)
    if source is None:
        return frozenset()
    classes = (node for node in ast.parse(source.read_bytes()).body if isinstance(node, ast.ClassDef))
    statements = (statement for node in classes if node.name == "EngineArgs" for statement in node.body)
    return frozenset(ast.unparse(each.target) for each in statements if isinstance(each, ast.AnnAssign))


def users_code_names(name: str, code: list[Path]) -> bool:
    """Whether one of these Python files has the name in quotes, as it would to look it up."""
    quoted = re.compile(rf"""["'](option\.|OPTION_)?{re.escape(name)}["']""", re.IGNORECASE)
    return any(quoted.search(file.read_text(errors="replace")) for file in code if file.is_file())
