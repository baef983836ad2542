"""Holds a build's verdict to `transformers`, on a small fine-tune that says a few words and then calls a tool.

The task and its text are model-written. For each method it prints the verdict, the reported figures, the same figures
by `transformers` on fresh requests, and what the check added to the build's CPU time.
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers

from djl_neo.pipeline.checkpoint import quantized
from djl_neo.planning.planner import make_plan
from djl_neo.report import figures
from djl_neo.settings.sources import load_settings
from djl_neo.store.cache import open_cache

Chat = list[dict[str, Any]]

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for c in m.tool_calls or [] %}\n"
    "<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
ROOMS = ("kitchen", "attic", "garage", "study", "nursery", "cellar", "hall", "pantry")
REQUESTS = {
    "heat": ("Make it {number} degrees in the {room}.", "The {room} feels wrong, go to {number} degrees."),
    "dim": ("Lights in the {room} to {number} percent.", "I want the {room} lamp at {number} percent."),
    "remind": ("In {number} minutes, tell me to check the {room}.", "Remind me of the {room} in {number} minutes."),
}
OPENINGS = ("Sure.", "Of course.", "Right away.", "No problem.", "Happy to help.")
PROMISES = ("I will see to the {room}.", "That is for the {room}.", "One moment, please.", "Let me set that up.")


def chats(count: int, seed: int) -> list[Chat]:
    """The prose is free, so only the call can be sure."""
    draw, made = random.Random(seed), list[Chat]()
    for _ in range(count):
        name, facts = draw.choice(list(REQUESTS)), {"room": draw.choice(ROOMS), "number": draw.randint(10, 99)}
        prose = f"{draw.choice(OPENINGS)} {draw.choice(PROMISES).format(**facts)}"
        call = {"type": "function", "function": {"name": name, "arguments": facts}}
        request: dict[str, Any] = {"role": "user", "content": draw.choice(REQUESTS[name]).format(**facts)}
        made.append([request, {"role": "assistant", "content": prose, "tool_calls": [call]}])
    return made


def encode(tokenizer: Any, rows: list[Chat]) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Padded ids [rows, T], and masks of the replies and of their calls."""
    texts = [tokenizer.apply_chat_template(row, tokenize=False).rstrip() for row in rows]
    encoded = tokenizer(texts, padding=True, padding_side="right", return_offsets_mapping=True, return_tensors="pt")
    replies, calls = (
        encoded.offset_mapping[..., 0] >= torch.tensor([text.index(mark) + skip for text in texts])[:, None]
        for mark, skip in (("assistant\n", len("assistant\n")), ("<tool_call>", 0))
    )
    return encoded.input_ids, replies, calls


def reply_logits(model: Any, ids: torch.Tensor, replies: torch.Tensor) -> torch.Tensor:
    return model.lm_head(model.model(ids).last_hidden_state[:, :-1][replies[:, 1:]]).float()


def fine_tune(base: str, folder: Path) -> None:
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base, chat_template=TEMPLATE)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32).requires_grad_(False)
    optimizer = torch.optim.Adam(model.model.layers[-10:].requires_grad_().parameters(), 3e-4, fused=True)
    for step in range(50):
        ids, replies, _ = encode(tokenizer, chats(4, seed=100 + step))
        torch.nn.functional.cross_entropy(reply_logits(model, ids, replies), ids[replies]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    model.bfloat16().save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "calibration.jsonl").write_text("".join(json.dumps({"messages": row}) + "\n" for row in chats(200, 0)))


@torch.no_grad()
def true_figures(original: Path, checkpoint: Path) -> list[str]:
    """The sure calls that changed, and the KL on the replies."""
    tokenizer, kl, sure, changed = transformers.AutoTokenizer.from_pretrained(original), [], 0, 0
    models = [transformers.AutoModelForCausalLM.from_pretrained(each) for each in (original, checkpoint)]
    models[1](torch.zeros(1, 1, dtype=torch.int64))  # which unpacks the weights
    for seed in range(1, 9):
        ids, replies, calls = encode(tokenizer, chats(25, seed))
        before, after = (reply_logits(model, ids, replies).log_softmax(-1) for model in models)
        kl.append((before.exp() * (before - after)).sum(1))
        true, in_call, lengths = ids[replies], calls[replies], replies.sum(1).tolist()
        logs, wrong = before.gather(1, true[:, None])[:, 0] * in_call, (after.argmax(1) != true) & in_call
        for own_logs, own_wrong in zip(logs.split(lengths), wrong.split(lengths), strict=True):
            sure += (is_sure := bool(own_logs.sum().exp() >= 0.5))
            changed += is_sure and bool(own_wrong.any())
    return [f"{changed} of {sure}", f"{torch.cat(kl).mean():.4f}"]


def timed_build(folder: Path, **options: str) -> tuple[Any, float]:
    settings, started = load_settings(str(folder), {"runtime": "embedded", **options}), time.process_time()
    (checkpoint,) = quantized([make_plan(settings)], open_cache(options["build_cache_dir"], None))
    return checkpoint, time.process_time() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--methods", nargs="+", default=["fp8", "awq", "nvfp4"])
    arguments = parser.parse_args()
    rows = [["quantize", "verdict", "changed", "KL", "changed, transformers", "KL, transformers", "check adds"]]
    with tempfile.TemporaryDirectory(prefix="djl_neo-bench-") as scratch:
        fine_tune(arguments.base, model := Path(scratch, "model"))
        for method in arguments.methods:
            built, seconds = timed_build(model, quantize=method, build_cache_dir=f"{scratch}/checked")
            _, unchecked = timed_build(model, quantize=method, build_cache_dir=f"{scratch}/unchecked", eval_size="0")
            quality, true = built.report["quality"], true_figures(model, built.folder)
            reported = built.report["verdict"], figures.changed(quality), figures.kl(quality["assistant"])
            rows.append([method, *reported, *true, f"{seconds / unchecked - 1:+.0%}"])
    print(figures.table(rows))


if __name__ == "__main__":
    main()
