"""Greedy text for the `generate` command."""

import time
from pathlib import Path
from typing import Any

from djl_neo.errors import InputError
from djl_neo.runtimes.embedded.engine import Engine, Job
from djl_neo.runtimes.embedded.jobs import check_prompt, encode
from djl_neo.runtimes.embedded.requests import RequestError
from djl_neo.settings.options import Options


def generate_text(deployment: Path, prompt: str, max_new_tokens: int, options: Options) -> dict[str, Any]:
    """The prompt is taken as it is, like `inputs` in a request: no chat template applies."""
    if max_new_tokens < 1:
        raise InputError(f"--max-new-tokens is {max_new_tokens}; give 1 or more.")
    try:
        prompt.encode()
    except UnicodeEncodeError:
        raise InputError("--prompt holds bytes that are not UTF-8; convert it, or use a UTF-8 locale.") from None
    engine = Engine(deployment, options)
    started = time.perf_counter()
    try:
        ids = encode(prompt, engine, add_special_tokens=True, truncate=None)
        check_prompt(ids, max_new_tokens, engine)
    except RequestError as error:
        raise InputError(error.message) from None
    tokens = list(engine.generate(Job(ids, max_new_tokens, stop_ids=engine.eos_ids)))
    return {
        "generated_text": "".join(token.text for token in tokens),
        "token_ids": [token.id for token in tokens],
        "seconds": time.perf_counter() - started,
    }
