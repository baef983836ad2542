"""Model folders as users write them, and what must hold for them under the bare worker and the real server alike."""

import json
import os
import shutil

from djl_neo.settings.properties import write_properties
from tests.server.worker import REPOSITORY
from tests.standins import runtimes, trtllm_build

RECIPE = {
    "quantize": "smoothquant",
    "smoothquant_alpha": 0.8,
    "smoothquant_per_channel": "true",
    "smoothquant_per_token": "true",
    "dtype": "fp8",
}
SMALL = {"calib_size": 4, "calib_max_seq_length": 64, "eval_size": 1}
ASYNC = {"rolling_batch": "disable", "async_mode": "true"}
QUESTION = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}
FORMATTERS = """
import json
from djl_python.input_parser import input_formatter
from djl_python.output_formatter import output_formatter

@input_formatter
def read(payload, tokenizer=None, **_):
    question = payload["inputs"][0] if "inputs" in payload else payload.get("question")
    if question is None:
        return payload
    parameters = {"max_new_tokens": 3, "do_sample": False}
    return {"inputs": question + tokenizer.eos_token, "parameters": parameters, "stream": payload.get("stream", False)}

@output_formatter
def write(reply):
    if isinstance(reply, str):
        data = reply.removeprefix("data: ").strip()
        if data == "[DONE]":
            return {"done": True}
        return {"piece": "".join(choice["text"] for choice in json.loads(data)["choices"])}
    assert reply.model_dump()["usage"]["completion_tokens"] > 1, "too short"
    choice = reply.choices[0]
    answer = choice.message.content if hasattr(choice, "message") else choice.text
    return {"object": reply.object, "answer": answer, "tokens": reply.usage.completion_tokens}
"""
CALIBRATED = "Calibration data:"


def configure(folder, **options):
    lines = {
        "engine": "Python",
        "maxWorkers": "1",
        "option.entryPoint": "djl_neo",
        "option.model_loading_timeout": "3600",
    }
    folder.mkdir(exist_ok=True)
    write_properties(
        folder / "serving.properties", lines | {f"option.{key}": str(value) for key, value in options.items()}
    )
    return folder


def real_model(folder, weights, **options):
    configure(folder, model_id=weights, runtime="embedded", **RECIPE | SMALL | options)
    shutil.copy(REPOSITORY / "djl_neo/calibration/builtin/chat.jsonl", folder / "calibration.jsonl")
    return folder


def greedy(prompt="the river", tokens=4, **fields):
    return {"inputs": prompt, "parameters": {"max_new_tokens": tokens, "do_sample": False}, **fields}


def stored(folder, kind):
    """The published entries of a model folder's cache."""
    return sorted(entry.parent for entry in folder.glob(f"djl_neo_cache/{kind}/[!.]*/entry.json"))


class Image:
    """Stand-ins for what one of LMI's GPU images carries. `environment` puts them on a worker's paths."""

    def __init__(self, folder, runtime, trtllm_version="0.21.0rc1"):
        self.folder, self.runtime = folder, runtime
        engineless = "tensorrt_llm_pytorch" if trtllm_version >= "1.3" else None
        runtimes.install(folder, {"vllm": "vllm", "trtllm": "tensorrt_llm"}[runtime], engineless)
        if runtime == "trtllm":
            trtllm_build.install(folder, trtllm_version)
        self.environment = {
            "SERVING_FEATURES": runtime,
            "PYTHONPATH": str(folder),
            "PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "STANDIN_EVENTS": str(folder / "events.jsonl"),
            "OPTION_TARGET_COMPUTE_CAPABILITY": "9.0",
            # LMI's vLLM handler keeps sessions in a shared folder, and makes a CloudWatch client, unused here.
            "OPTION_SESSIONS_PATH": str(folder / "sessions"),
            "AWS_DEFAULT_REGION": "us-east-1",
        }

    def events(self, event):
        return runtimes.events(self.folder / "events.jsonl", event)


def spoil_a_scale(folder):
    """The worker imports model.py in search of formatters, which lets a test reach into its quantizer."""
    (folder / "model.py").write_text("from tests.standins import spoiled_scale\nspoiled_scale.install_once(layer=1)\n")
    return folder


def assert_stopped_at_the_spoiled_layer(folder, message):
    assert "option.max_kl" in message
    assert not stored(folder, "checkpoints") and not stored(folder, "deployments")
    (rejection,) = stored(folder, "rejections")
    assert json.loads((rejection / "report.json").read_text())["quality"]["worst_layers"][0] == 1
