"""`build --samples`: held-out prompts with both models' answers. They quote the user's text, so nothing stores them."""

from djl_neo.errors import InputError
from djl_neo.pipeline import Build
from djl_neo.pipeline.text import sequences_for
from djl_neo.runtimes.embedded.generate import continuations

PROMPT_TOKENS = 64  # of text in which no assistant speaks
ANSWER_TOKENS = 48


def samples(build: Build, count: int) -> list[dict[str, str]]:
    plan = build.plan
    if not (plan and plan.recipe and build.report["quality"]) or plan.config.quantization:
        raise InputError("--samples needs an unquantized model, a method and held-out text; remove the flag")
    sequences, prompts = sequences_for(plan, build.report.get("held_out_first")), []
    for ids, answers in zip(sequences.held_out[:count].tolist(), sequences.answers.tolist(), strict=False):
        turns = (place for place in range(1, len(ids)) if answers[place] and not answers[place - 1])
        prompts.append(ids[: next(turns, min(PROMPT_TOKENS, len(ids) // 2 + 1))])
    original, quantized = (
        continuations(folder, prompts, ANSWER_TOKENS, plan.source.trust_remote_code)
        for folder in (plan.source.folder(), build.checkpoint)
    )
    texts = plan.source.tokenizer().batch_decode(prompts)
    return [
        {"prompt": prompt, "original": before, "quantized": after}
        for prompt, before, after in zip(texts, original, quantized, strict=True)
    ]
