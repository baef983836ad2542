"""Lists the request fields of LMI, OpenAI, vLLM, TGI and TensorRT-LLM that our schemas do not support.

Left out are those that only label a request or tune a cache, such as `user`: no reply depends on them.
"""

_OFF_WHEN_EMPTY = """
    additional_model_outputs allowed_token_ids audio bad bad_sequences bad_token_ids bad_words bad_words_ids
    cached_prompt chat_template ec_transfer_params embedding_bias end_id eos_token_id extra_body functions
    grammar guided_choice guided_decoding guided_decoding_backend guided_grammar guided_json guided_regex
    guided_whitespace_pattern image images kv_transfer_params logit_bias logits_processors logprob_token_ids
    lora_request max_length max_time media_io_kwargs mm_processor_kwargs moderation prediction prompt_embeds
    prompt_logprobs prompt_token_ids random_seed repetition_detection requestType sampling_params
    stop_words structural_tag structured_outputs suffix thinking_token_budget tool_prompt top_p_decay top_p_min
    top_p_reset_ids vllm_xargs web_search_options
"""
_OFF_WHEN_FALSE = """
    early_stopping return_context_logits return_mm_kwargs return_prompt_text return_token_ids
    return_token_offsets return_tokens_as_token_ids store use_beam_search watermark watermarking
"""
_OFF_WHEN_TRUE = "detokenize spaces_between_special_tokens"
_OFF_AT_0 = """
    beam_search_diversity_rate diversity_penalty min_new_tokens min_tokens no_repeat_ngram_size penalty_alpha priority
    prompt_ignore_length routed_experts_prompt_start
"""
_OFF_AT_1 = (
    "beam_width best_of length_penalty n num_beam_groups num_beams num_return_sequences stream_interval typical_p"
)

# By name, the values that ask for nothing, beside null and an empty list, object or text. Any other is refused.
UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(_OFF_WHEN_EMPTY.split(), ()),
    **dict.fromkeys(_OFF_WHEN_FALSE.split(), (False,)),
    **dict.fromkeys(_OFF_WHEN_TRUE.split(), (True,)),
    **dict.fromkeys(_OFF_AT_0.split(), (0,)),
    **dict.fromkeys(_OFF_AT_1.split(), (1,)),
    "function_call": ("auto", "none"),
    "min_length": (0, 1),
    "mm_payload": ("tensors",),
    "modalities": (["text"],),
    "service_tier": ("auto", "default"),
    "top_n_tokens": (0, 1),  # LMI reads it as n
    "truncation_side": ("left",),
    "verbosity": ("medium",),
}
