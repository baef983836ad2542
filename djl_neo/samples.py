"""`build --samples`: held-out requests with both models' answers. They quote the user's text, so none is stored."""

from djl_neo.errors import InputError
from djl_neo.model.sample import Sample
from djl_neo.pipeline import Build
from djl_neo.pipeline.text import sequences_for
from djl_neo.runtimes.embedded.generate import greedy_replies
from djl_neo.store.entry import read_entry

_ANSWER_TOKENS = 48  # or twice the reply that the data has


def samples(build: Build, count: int) -> list[dict[str, str]]:
    plan = build.plan
    if not (plan and plan.recipe and build.report["quality"]) or plan.config.quantization:
        raise InputError("--samples needs an unquantized model, a method and held-out text; remove the flag")
    shown = sequences_for(plan, read_entry(build.checkpoint)).held_out.samples[:count]
    tokenizer = plan.source.tokenizer()
    lengths = [min(_answer_tokens(each), max(1, plan.limits.max_seq_len - len(each.prompt))) for each in shown]
    original, quantized = (
        greedy_replies(folder, shown, lengths, plan.source.trust_remote_code)
        for folder in (plan.source.folder(), build.checkpoint)
    )
    return [
        {"prompt": tokenizer.decode(_shown_prompt(sample)), "original": before.text, "quantized": after.text}
        for sample, before, after in zip(shown, original, quantized, strict=True)
    ]


def _shown_prompt(sample: Sample) -> list[int]:
    """With one token for each run of an image's."""
    in_image = sample.in_image.tolist()
    return [token for at, token in enumerate(sample.prompt) if not (at and in_image[at] and in_image[at - 1])]


def _answer_tokens(sample: Sample) -> int:
    return max(_ANSWER_TOKENS, 2 * (len(sample) - len(sample.prompt))) if sample.replies else _ANSWER_TOKENS
