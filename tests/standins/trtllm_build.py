"""A stand-in for `trtllm-build`, which needs a GPU. Like the real command it rejects unknown flags and bad values.

`install(folder, version)` writes the command and the package metadata of that TensorRT-LLM version into a folder:
put `folder / "bin"` on PATH, and `folder` on `sys.path` and PYTHONPATH, or call `activate`, which does all of it.

An "engine" is a copy of its rank file, so a stand-in runtime can compute real logits from it. Each call appends
its arguments and environment to `folder / "calls.jsonl"`. STANDIN_BUILD picks a fault:

    fail         exits with 1 and TensorRT's out-of-memory line
    killed       dies of SIGKILL after config.json is written
    half         exits with 0, although the last rank's engine is missing
    empty        exits with 0, although the last rank's engine is empty
    shrink       builds for half of the max_seq_len that was asked for
    hang         writes its process id to `folder / "pid"` and never ends
"""

import argparse
import json
import os
import shutil
import signal
import sys
from pathlib import Path

DTYPES = ["auto", "float16", "float32", "bfloat16", "int32", "disable"]
NUMBERS = {
    "max_batch_size": 2048,
    "max_input_len": 1024,
    "max_seq_len": None,
    "max_beam_width": 1,
    "max_num_tokens": 8192,
    "opt_num_tokens": None,
    "max_encoder_input_len": 1024,
    "max_prompt_embedding_table_size": 0,
    "max_lora_rank": 64,
    "max_draft_len": 0,
    "tokens_per_block": 32,
    "workers": 1,
}
SWITCHES = [
    "strip_plan",
    "weight_sparsity",
    "weight_streaming",
    "fast_build",
    "enable_debug_output",
    "dry_run",
    "monitor_memory",
    "gather_context_logits",
    "gather_generation_logits",
    "gather_all_token_logits",
]
FEATURES = [
    "context_fmha",
    "bert_context_fmha_fp32_acc",
    "remove_input_padding",
    "use_paged_context_fmha",
    "use_fp8_context_fmha",
    "fuse_fp4_quant",
    "multiple_profiles",
    "paged_state",
    "streamingllm",
    "norm_quant_fusion",
    "reduce_fusion",
    "user_buffer",
    "use_fused_mlp",
    "pp_reduce_scatter",
    "dora_plugin",
]
CHOICES = {
    **dict.fromkeys(FEATURES, ("enable", "disable")),
    **{f"{name}_plugin": DTYPES for name in ("gpt_attention", "fp8_rowwise_gemm", "lora", "moe", "nccl")},
    **{f"{name}_plugin": ("fp8", "disable") for name in ("gemm_swiglu", "low_latency_gemm", "low_latency_gemm_swiglu")},
    "gemm_plugin": (*DTYPES, "fp8", "nvfp4"),
    "gemm_allreduce_plugin": ("float16", "bfloat16", "disable"),
    "kv_cache_type": ("continuous", "paged", "disabled"),
    "speculative_decoding_mode": ("draft_tokens_external", "lookahead_decoding", "medusa", "eagle"),
    "logits_dtype": ("float16", "float32"),
    "profiling_verbosity": ("layer_names_only", "detailed", "none"),
    "log_level": ("internal_error", "error", "warning", "info", "verbose", "debug"),
}


def install(folder, version="0.21.0rc1"):
    folder = Path(folder)
    for old in folder.glob("tensorrt_llm-*.dist-info"):
        shutil.rmtree(old)
    info = folder / f"tensorrt_llm-{version}.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: tensorrt_llm\nVersion: {version}\n")
    command = folder / "bin" / "trtllm-build"
    command.parent.mkdir(exist_ok=True)
    command.write_text(
        f"#!{sys.executable}\nimport runpy\nrunpy.run_path({__file__!r})['main']({str(folder)!r}, {version!r})\n"
    )
    command.chmod(0o755)
    return folder


def activate(monkeypatch, folder, version="0.21.0rc1"):
    folder = install(folder, version)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)
    monkeypatch.setenv("PATH", str(folder / "bin"), prepend=os.pathsep)
    return folder


def calls(folder):
    log = Path(folder) / "calls.jsonl"
    return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []


def parse(version):
    parser = argparse.ArgumentParser(prog="trtllm-build", allow_abbrev=False)
    for name in ("checkpoint_dir", "output_dir"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--input_timing_cache")
    parser.add_argument("--output_timing_cache", default="model.cache")
    for name, default in NUMBERS.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    for name in SWITCHES:
        parser.add_argument(f"--{name}", action="store_true")
    for name, choices in CHOICES.items():
        parser.add_argument(f"--{name}", choices=choices)
    if tuple(map(int, version.split(".")[:2])) < (1, 2):
        parser.add_argument("--auto_parallel", type=int)
        parser.add_argument("--gpus_per_node", type=int)
        parser.add_argument("--cluster_key")
    return parser.parse_args()


def refuse_as_upstream_does(arguments, pretrained, version):
    algorithm, rope = pretrained["quantization"]["quant_algo"], pretrained.get("rotary_scaling") or {}
    assert arguments.streamingllm != "enable", "StreamingLLM is no longer supported"
    assert arguments.pp_reduce_scatter != "enable" or "moe" in pretrained, "PP reduce scatter is only for Mixtral"
    assert not ("qwen_type" in pretrained and algorithm == "FP8_PER_CHANNEL_PER_TOKEN"), "unexpected mrope_params"
    assert not ("moe" in pretrained and algorithm == "W4A8_AWQ"), "the experts' scales do not fit"
    assert not (rope.get("type") == "dynamic" and version >= "1.1" and "alpha" not in rope), "KeyError: 'alpha'"
    factor = rope.get("factor", 1) if rope.get("type") != "llama3" else 1
    assert (arguments.max_seq_len or 0) <= pretrained["max_position_embeddings"] * factor, "max_seq_len is too large"


def main(folder, version):
    folder, fault = Path(folder), os.environ.get("STANDIN_BUILD")
    with open(folder / "calls.jsonl", "a") as log:
        print(json.dumps({"arguments": sys.argv[1:], "environment": sorted(os.environ)}), file=log)
    arguments = parse(version)
    print(f"[TensorRT-LLM] stand-in for version {version}", flush=True)
    if fault == "hang":
        (folder / "pid").write_text(str(os.getpid()))
        print("[TRT-LLM] [I] hanging", flush=True)
        signal.pause()
    if fault == "fail":
        print("[TRT] [E] [defaultAllocator.cpp::allocate::31] Error Code 1: Cuda Runtime (out of memory)", flush=True)
        sys.exit("AssertionError: Engine building failed, please check error log.")

    pretrained = json.loads((arguments.checkpoint_dir / "config.json").read_text())
    refuse_as_upstream_does(arguments, pretrained, version)
    build = {name: getattr(arguments, name) for name in NUMBERS if name != "workers"}
    build["max_seq_len"] = (build["max_seq_len"] or pretrained["max_position_embeddings"]) // (1 + (fault == "shrink"))
    build["max_input_len"] = min(build["max_input_len"], build["max_seq_len"])
    build["max_num_tokens"] = min(build["max_num_tokens"], build["max_seq_len"] * build["max_batch_size"])
    build["plugin_config"] = {"manage_weights": arguments.fast_build}
    padded = "disable" in (arguments.remove_input_padding, arguments.gpt_attention_plugin)
    build["plugin_config"]["no_inflight_batching"] = padded or arguments.kv_cache_type not in (None, "paged")
    output = arguments.output_dir
    output.mkdir(parents=True, exist_ok=True)
    Path(arguments.output_timing_cache).write_bytes(b"timings")
    config = {"version": version, "pretrained_config": pretrained, "build_config": build}
    (output / "config.json").write_text(json.dumps(config))
    if fault == "killed":
        os.kill(os.getpid(), signal.SIGKILL)

    ranks = pretrained["mapping"]["world_size"]
    for rank in range(ranks - (fault == "half")):
        shutil.copyfile(arguments.checkpoint_dir / f"rank{rank}.safetensors", output / f"rank{rank}.engine")
        if arguments.fast_build:
            (output / f"rank{rank}_managed_weights.safetensors").write_bytes(b"weights")
    if fault == "empty":
        (output / f"rank{ranks - 1}.engine").write_bytes(b"")
    print("[TRT-LLM] [I] Total time of building all engines: 00:00:00")
