"""`evaluate` on what others made: a checkpoint of llm-compressor's, and real vLLM on loopback."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil
import pytest

from tests.runtimes.real_vllm.process import ENVIRONMENT, TIMEOUT
from tests.server.real_server import free_port
from tests.tuned_model import true_figures

ONESHOT = """
import sys, transformers
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
source, folder, scheme = sys.argv[1:]
model = transformers.AutoModelForCausalLM.from_pretrained(source, torch_dtype="auto")
oneshot(model=model, recipe=QuantizationModifier(targets="Linear", scheme=scheme, ignore=["lm_head"]))
model.save_pretrained(folder, save_compressed=True)
transformers.AutoTokenizer.from_pretrained(source).save_pretrained(folder)
"""


@pytest.mark.llm_compressor
@pytest.mark.parametrize(("scheme", "method"), [("W4A16", "awq_w4a16"), ("FP8_DYNAMIC", "fp8_dynamic")])
def test_a_checkpoint_of_llm_compressors_has_the_loss_that_transformers_finds(
    run, tuned, held_out, tmp_path, scheme, method
):
    subprocess.run([os.environ["LLM_COMPRESSOR"], "-c", ONESHOT, tuned, tmp_path / "theirs", scheme], check=True)
    report = run("evaluate", tmp_path / "theirs", "--original", tuned, eval_dataset="held-out.jsonl").json
    kl, sure, changed = true_figures(tuned, tmp_path / "theirs", held_out)
    assert (report["verdict"], report["method"]) == ("passed", method)
    assert report["quality"]["replies"] == {"held_out": 60, "sure": sure, "changed": changed}
    assert report["quality"]["assistant"]["kl"] == pytest.approx(float(kl.mean()), rel=0.25)


@contextmanager
def vllm_serving(folder, log):
    port = free_port()
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", folder, "--host", "127.0.0.1"]
    command += ["--port", str(port), "--enforce-eager", "--max-model-len", "256"]
    command += ["--worker-extension-cls", "tests.runtimes.real_vllm.worker.WithStandIns"]
    environment = os.environ | ENVIRONMENT | {"VLLM_CPU_KVCACHE_SPACE": "1"}
    with log.open("w") as output:
        server = psutil.Popen(command, env=environment, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + TIMEOUT
        while not any(each.status == "LISTEN" and each.laddr.port == port for each in server.net_connections()):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(1)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        for process in [*server.children(recursive=True), server] if server.poll() is None else ():
            process.kill()
        server.wait()


@pytest.mark.vllm
def test_real_vllm_is_judged_by_its_replies(run, tuned, held_out, tmp_path):
    built = run("build", tuned, quantize="awq", eval_dataset="held-out.jsonl")
    expected, tool = built.json["report"]["quality"], {"type": "function", "function": {"name": "f"}}
    (tuned / "tools.jsonl").write_text(
        "".join(json.dumps({"messages": row[:-1], "tools": [tool]}) + "\n" for row in held_out[:24])
    )
    (tuned / "plain.txt").write_text("The river runs under the glass, and on to the sea.")

    with vllm_serving(built.checkpoint, tmp_path / "log") as url:

        def evaluate(address, data, **options):
            return run("evaluate", address, "--original", tuned, eval_dataset=data, max_seq_len=256, **options).json

        for address in (url, f"{url}/completions"):
            report = evaluate(address, "held-out.jsonl")
            assert report["quality"]["replies"] == expected["replies"] and len(report["notes"]) == 1
            assert report["quality"]["assistant"]["kl"] < max(3 * expected["assistant"]["kl"], 1e-3)
        assert evaluate(url, "tools.jsonl")["quality"]["generated"] == {"replies": 24, "longer": 0, "looping": 0}
        assert 0 < evaluate(url, "plain.txt")["quality"]["kl"] < 0.3

        (tuned / "chat_template.jinja").write_text("<s>[user] a1234</s>[assistant] ")  # to which the answer is "red"
        assert (
            "Its chat template may differ"
            in evaluate(url, "tools.jsonl", max_changed_replies=100, status=3)["notes"][-1]
        )
