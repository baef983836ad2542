"""`build --samples`: held-out prompts with both models' answers. They quote the user's text, so nothing stores them."""

from pathlib import Path

from djl_neo.errors import InputError
from djl_neo.host.arithmetic import release_gpu_memory
from djl_neo.pipeline import Build
from djl_neo.pipeline.text import windows_for
from djl_neo.runtimes.embedded.engine import Engine
from djl_neo.runtimes.requests.job import Job
from djl_neo.settings.options import Options

PROMPT_TOKENS = 64  # of text in which no assistant speaks
ANSWER_TOKENS = 48


def samples(build: Build, count: int) -> list[dict[str, str]]:
    plan = build.plan
    if not (plan and plan.recipe and build.report["quality"]) or plan.config.quantization:
        raise InputError("--samples needs an unquantized model, a method and held-out text; remove the flag")
    windows, prompts = windows_for(plan, build.report.get("held_out_first")), []
    for ids, answers in zip(windows.held_out[:count].tolist(), windows.answers.tolist(), strict=False):
        turns = (place for place in range(1, len(ids)) if answers[place] and not answers[place - 1])
        prompts.append(ids[: next(turns, min(PROMPT_TOKENS, len(ids) // 2 + 1))])
    options = Options.model_construct(
        max_seq_len=max(map(len, prompts)) + ANSWER_TOKENS, trust_remote_code=plan.source.trust_remote_code
    )
    original, quantized = (_answers(folder, prompts, options) for folder in (plan.source.folder(), build.checkpoint))
    texts = plan.source.tokenizer().batch_decode(prompts)
    return [
        {"prompt": prompt, "original": before, "quantized": after}
        for prompt, before, after in zip(texts, original, quantized, strict=True)
    ]


def _answers(folder: Path, prompts: list[list[int]], options: Options) -> list[str]:
    engine = Engine(folder, options)
    jobs = [Job(ids, ANSWER_TOKENS, stop_ids=engine.eos_ids) for ids in prompts]
    answers = ["".join(token.text for token in engine.generate(job)) for job in jobs]
    del engine
    release_gpu_memory()
    return answers
