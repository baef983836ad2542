"""The manual's commands for task scores, with the real lm-eval in LM_EVAL and the real DJL Serving, on loopback."""

import json
import os
import re
import shlex
import subprocess
import sys

import pytest
import torch
import transformers

from tests.server.folders import SMALL, configure, stored
from tests.server.real_server import free_port
from tests.server.worker import PATIENCE, REPOSITORY, Log

pytestmark = pytest.mark.lm_eval

ROWS = [
    {"question": "The capital of France is", "choices": ["Paris", "a river in Spain"], "answer": 0},
    {"question": "One, two, three,", "choices": ["seven, six", "four, five"], "answer": 1},
    {
        "question": "Beijing in Chinese is 北",
        "choices": ["京", "😀 naïve"],
        "answer": 0,
    },  # characters of several tokens
    {"question": "The river runs under the glass. " * 9 + "The river", "choices": ["runs", "sings"], "answer": 0},
]
NEW_TOKENS, STOP = 8, "."
TASKS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer"},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[answer]}}",
        "generation_kwargs": {"until": [STOP], "max_gen_toks": NEW_TOKENS, "do_sample": False},
    },
}


def write_tasks(folder):
    folder.mkdir()
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    shared = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(folder / "rows.jsonl")}}}
    shared |= {"test_split": "test", "doc_to_text": "question"}
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name} | shared | task))  # JSON is YAML


def manuals_commands(port):
    section = (REPOSITORY / "docs/serving.md").read_text().partition("## Task scores")[2]
    block = re.search(r"```\n(.*?)```", section, re.DOTALL)[1].replace("\\\n", "")
    block = re.sub(r"--tasks \S+", f"--tasks {','.join(TASKS)} --include_path tasks", block)
    serve, lm_eval = map(shlex.split, block.replace("8080", str(port)).splitlines())
    assert (serve[0], lm_eval[0]) == ("djl-neo", "lm-eval")
    return [sys.executable, "-m", "djl_neo", *serve[1:]], [os.environ["LM_EVAL"], *lm_eval[1:]]


def run_manual(folder):
    """Each task's samples as lm-eval logged them, in the order of the rows."""
    serve, lm_eval = manuals_commands(free_port())
    write_tasks(folder / "tasks")
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY), "HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "hf")}
    server = subprocess.Popen(serve, cwd=folder, env=environment, stderr=subprocess.PIPE, text=True)
    try:
        Log(server.stderr).wait_for("Serving on http://")
        subprocess.run(lm_eval, cwd=folder, env=environment, check=True, timeout=PATIENCE)
    finally:
        server.terminate()
        server.wait(PATIENCE)
    logged = {name: next(folder.glob(f"scores/*/samples_{name}_*.jsonl")).read_bytes().splitlines() for name in TASKS}
    return {name: sorted(map(json.loads, logged[name]), key=lambda sample: sample["doc_id"]) for name in TASKS}


@torch.no_grad()
def assert_as_transformers(samples, weights):
    model = transformers.AutoModelForCausalLM.from_pretrained(weights, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(weights)
    for row, chosen, written in zip(ROWS, samples["choose"], samples["write"], strict=True):
        prompt = tokenizer(row["question"], return_tensors="pt").input_ids
        for choice, (likelihood, is_greedy) in zip(row["choices"], chosen["filtered_resps"], strict=True):
            ids = tokenizer(f"{row['question']} {choice}", return_tensors="pt").input_ids
            logprobs = model(ids).logits[0, prompt.shape[1] - 1 : -1].log_softmax(-1)
            targets = ids[0, prompt.shape[1] :]
            assert float(likelihood) == pytest.approx(float(logprobs.gather(1, targets[:, None]).sum()), abs=0.01)
            assert str(is_greedy) == str(logprobs.argmax(1).equal(targets))
        reply = model.generate(prompt, max_new_tokens=NEW_TOKENS, do_sample=False)[0, prompt.shape[1] :]
        assert written["resps"] == [[tokenizer.decode(reply, skip_special_tokens=True).partition(STOP)[0]]]


def test_the_scores_of_a_real_model_are_transformers(installation, smollm, tmp_path):
    folder = configure(tmp_path / "my-model", quantize="none", runtime="embedded", dtype="fp32")
    for file in smollm.iterdir():
        (folder / file.name).symlink_to(file)
    samples = run_manual(tmp_path)
    assert_as_transformers(samples, smollm)
    assert samples["choose"][0]["acc"] == 1 and "Paris" in samples["write"][0]["resps"][0][0]


def test_the_scores_of_a_quantized_model_are_its_checkpoints(installation, tiny_model, tmp_path):
    folder = configure(tiny_model.rename(tmp_path / "my-model"), quantize="gptq", runtime="embedded", **SMALL)
    with open(folder / "serving.properties", "a") as file:
        file.write("option.dtype=fp32\noption.max_kl=100\n")
    samples = run_manual(tmp_path)
    (checkpoint,) = stored(folder, "checkpoints")
    assert_as_transformers(samples, checkpoint)
