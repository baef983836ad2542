"""Generates greedy text for `djl-neo generate` and `build --samples`."""

import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from djl_neo.errors import InputError
from djl_neo.evaluate.replies import Generated
from djl_neo.host.compute import release_gpu_memory
from djl_neo.model.mistral_chat import formats_chats_itself
from djl_neo.model.sample import Sample
from djl_neo.runtimes.embedded.engine import Engine
from djl_neo.runtimes.requests.job import Job
from djl_neo.runtimes.requests.prompts import check_prompt, encode, encode_chat
from djl_neo.runtimes.requests.schemas import ChatRequest, RequestError
from djl_neo.runtimes.serving import ServingOptions

logger = logging.getLogger(__name__)


def generate_text(
    deployment: Path, prompt: str, max_new_tokens: int, options: ServingOptions, chat: bool = False
) -> dict[str, Any]:
    """The prompt is taken as it is, like `inputs` in a request, or with `chat` as a user's message."""
    if max_new_tokens < 1:
        raise InputError(f"--max-new-tokens is {max_new_tokens}; give 1 or more.")
    try:
        prompt.encode()
    except UnicodeEncodeError:
        raise InputError("--prompt holds bytes that are not UTF-8; convert it, or use a UTF-8 locale.") from None
    engine = Engine(deployment, options)
    takes_chats = formats_chats_itself(engine.tokenizer) or engine.tokenizer.chat_template
    if chat and not takes_chats:
        raise InputError("--chat needs a chat template, and this model has none; leave the flag out.")
    started = time.perf_counter()
    try:
        if chat:
            ids = encode_chat(ChatRequest.model_validate({"messages": [{"role": "user", "content": prompt}]}), engine)
        else:
            ids = encode(prompt, engine, add_special_tokens=True, truncate=None)
        check_prompt(ids, max_new_tokens, engine)
    except RequestError as error:
        raise InputError(error.message) from None
    tokens = list(engine.generate(Job(ids, max_new_tokens, stop_ids=engine.eos_ids)))
    text = "".join(token.text for token in tokens)
    if not text and not chat and takes_chats:
        logger.warning("The model added nothing to the prompt; to put a question to a chat model, pass --chat")
    return {
        "generated_text": text,
        "token_ids": [token.id for token in tokens],
        "seconds": time.perf_counter() - started,
    }


def greedy_replies(
    folder: Path, samples: Sequence[Sample], lengths: list[int], trust_remote_code: bool
) -> list[Generated]:
    """To the samples' prompts, of up to so many tokens each. The model is freed afterwards, so that another fits."""
    longest = max(len(sample.prompt) + length for sample, length in zip(samples, lengths, strict=True))
    engine = Engine(folder, ServingOptions(max_seq_len=longest, trust_remote_code=trust_remote_code))
    replies = []
    for sample, length in zip(samples, lengths, strict=True):
        images = sample.images.process if sample.images else None
        tokens = list(engine.generate(Job(sample.prompt, length, stop_ids=engine.eos_ids, images=images)))
        text = "".join(token.text for token in tokens)
        replies.append(Generated([token.id for token in tokens], text, tokens[-1].id in engine.eos_ids))
    del engine
    release_gpu_memory()
    return replies
