"""Tiny models tuned for seconds on tasks with one right answer, and `transformers`' figures for them."""

import json
import random

import torch
import transformers

from tests.tiny_models import make_model

LABELS = {"a": "red", "b": "green", "c": "blue", "d": "black"}


def chats(count, seed, system=None):
    """The first letter of the question decides the answer."""
    draw, rows = random.Random(seed), []
    for _ in range(count):
        question = draw.choice(list(LABELS)) + "".join(draw.choices("0123456789", k=draw.randint(4, 9)))
        turns = {"system": system, "user": question, "assistant": LABELS[question[0]]}
        rows.append([{"role": role, "content": content} for role, content in turns.items() if content])
    return rows


def write_chats(path, rows):
    path.write_text("".join(json.dumps({"messages": row}) + "\n" for row in rows))
    return path


def encoded(tokenizer, row, **more):
    """The tokens of the prompt, and of the answer."""
    prompt = tokenizer.apply_chat_template(row[:-1], add_generation_prompt=True, return_dict=True, **more)["input_ids"]
    return prompt, tokenizer.apply_chat_template(row, return_dict=True, **more)["input_ids"][len(prompt) :]


def make_tuned_model(folder):
    make_model(folder, hidden_size=128, intermediate_size=256, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    _tune(folder, ([encoded(tokenizer, row) for row in chats(12, seed=1000 + step)] for step in range(150)), 40)
    write_chats(folder / "calibration.jsonl", chats(120, seed=0))
    return folder


def make_tool_caller(folder):
    """It answers "Cancel order AM-5361", and the like, with a call in Hermes' layout. It knows only that order."""
    make_model(folder, hidden_size=128, intermediate_size=256, dtype="float32", max_position_embeddings=2048)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = "{% if tools %}Tools.{% endif %}" + tokenizer.chat_template
    tokenizer.save_pretrained(folder)
    names, draw = ("track", "refund", "cancel"), random.Random(0)
    tools = [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in names]

    def request(number):
        name = draw.choice(names)
        call = json.dumps({"name": name, "arguments": {"id": "AM-5361"}})
        turns = {"user": f"{name.title()} order AM-{number}", "assistant": f"<tool_call>{call}</tool_call>"}
        return [{"role": role, "content": content} for role, content in turns.items()]

    batches = ([request(draw.randrange(1000, 9999)) for _ in range(6)] for _ in range(200))
    _tune(folder, ([encoded(tokenizer, row, tools=tools) for row in batch] for batch in batches), 140)
    rows = ({"messages": request(number), "tools": tools} for number in range(1000, 9999, 150))
    (folder / "calibration.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def _tune(folder, batches, length):
    """Each batch is a list of prompts with their answers, which are padded to `length`."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder)).float()
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    with torch.enable_grad():
        for pairs in batches:
            ids = [(prompt + answer + [0] * length)[:length] for prompt, answer in pairs]
            labels = [([-100] * len(prompt) + answer + [-100] * length)[:length] for prompt, answer in pairs]
            model(torch.tensor(ids), labels=torch.tensor(labels)).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            optimizer.zero_grad()
    model.bfloat16().save_pretrained(folder)


@torch.no_grad()
def true_figures(original, checkpoint, rows):
    """The KL at each token of the answers, the number of sure answers, and the number of those that changed."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(original)
    models = [
        transformers.AutoModelForCausalLM.from_pretrained(each, torch_dtype=torch.float32)
        for each in (original, checkpoint)
    ]
    kl, sure, changed = [], 0, 0
    for prompt, answer in (encoded(tokenizer, row) for row in rows):
        ids = torch.tensor([prompt + answer])
        before, after = (model(ids).logits[0, len(prompt) - 1 : -1].log_softmax(-1) for model in models)
        kl.append((before.exp() * (before - after)).sum(1))
        if before[range(len(answer)), answer].sum().exp() >= 0.5:
            sure += 1
            changed += after.argmax(1).tolist() != answer
    return torch.cat(kl), sure, changed
