"""Parses the command line, runs one of `commands`, prints its result and returns the exit status."""

import argparse
import contextlib
import json
import logging
import os
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NoReturn

from djl_neo import __version__, commands, logs
from djl_neo.errors import InputError, NeoError
from djl_neo.template import DEFAULT_TEMPLATE, TEMPLATES

logger = logging.getLogger(__name__)

_MODEL = "a folder (serving.properties, weights or both) or Hub id"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see {self.prog} --help")


def _override(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise argparse.ArgumentTypeError(f"{text!r} is not KEY=VALUE, such as quantize=fp8")
    return key.strip(), value


def _number(kind: type, least: int, most: int) -> Callable[[str], float]:
    def parse(text: str) -> float:
        with contextlib.suppress(ValueError):
            if least <= (value := kind(text)) <= most:
                return value
        raise argparse.ArgumentTypeError(f"{text!r} is not a {'whole ' * (kind is int)}number from {least} to {most}")

    return parse


def _folder(text: str) -> Path:
    if not text:  # an unset shell variable would otherwise mean the working directory
        raise argparse.ArgumentTypeError("the name is empty")
    return Path(text).expanduser()


def _endpoint_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?", text):
        raise argparse.ArgumentTypeError(f"{text!r}: SageMaker takes up to 63 letters, digits and inner hyphens")
    return text


def _add_endpoint_flags(deploy: _Parser, delete: _Parser) -> None:
    for command in (deploy, delete):
        command.add_argument("--name", required=True, type=_endpoint_name, help="the endpoint's")
        command.add_argument("--region", help="default: that of your AWS profile")
    delete.add_argument("--s3-uri", help="as given to deploy; deletes the uploaded files too")
    add, seconds = deploy.add_argument, _number(int, 60, 3600)
    add("folder", metavar="FOLDER", type=_folder, help="from pack, or from build --output")
    add("--s3-uri", required=True, help="the files go under this prefix, uncompressed")
    add("--role", required=True, help="ARN of the execution role")
    add("--instance-type", required=True, help="such as ml.g6e.2xlarge")
    add("--instance-count", type=_number(int, 1, 1000), help="default: the running version's, or 1")
    add("--image", help="its address in ECR; default: LMI's for the folder's runtime and the region")
    add("--derived-image", action="store_true", help="the image has djl_neo installed")
    add("--ami-version", help="SageMaker's InferenceAmiVersion; default: one for the image's CUDA")
    add("--volume-gb", type=_number(int, 1, 512), help="disk size, for instance types without local storage")
    add("--network-isolation", action="store_true", help="the container gets no network")
    add("--startup-timeout", type=seconds, default=3600, help="seconds to build and load; default 3600")
    add("--download-timeout", type=seconds, default=3600, help="seconds to fetch the files; default 3600")
    add("--env", type=_override, action="append", default=[], metavar="NAME=VALUE", help="repeatable")
    add("--bake-seconds", type=_number(int, 0, 3600), default=300, help="for each step of a rollout; default 300")
    add("--alarm", dest="alarms", metavar="NAME", action="append", default=[], help="rolls back, in place of ours")
    add("--prompt", default="The capital of France is", help="of the one request that is sent")
    add("--clean-up", action="store_true", help="delete a new endpoint again after the request")
    add("--dry-run", action="store_true", help="print the uploads and API calls, and make none")
    add(
        "--running",
        metavar="FOLDER",
        type=_folder,
        nargs="?",
        const=True,
        default=False,
        help="for a dry run of a rollout: the running version's folder; without one, AWS is asked",
    )


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="djl-neo", description="Quantize a language model for DJL Serving.", allow_abbrev=False)
    parser.add_argument("--json", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--version", action="version", version=f"djl-neo {__version__}")
    top = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(run: Callable, name: str, group: argparse._SubParsersAction = top, model: bool = True) -> _Parser:
        command = group.add_parser(name, help=run.__doc__, description=run.__doc__, allow_abbrev=False)
        command.set_defaults(run=run)
        if model:
            command.add_argument("model", metavar="MODEL", help=_MODEL)
        if run not in (commands.neo, commands.verify, commands.deploy, commands.delete):
            command.add_argument(
                "-o",
                "--option",
                dest="overrides",
                metavar="KEY=VALUE",
                type=_override,
                action="append",
                default=[],
                help="an option, without its prefix; beats serving.properties; repeatable",
            )
        command.add_argument(
            "--json", action="store_true", default=argparse.SUPPRESS, help="print one JSON object, and nothing else"
        )
        return command

    init = add(commands.init, "init", model=False)
    init.add_argument("folder", metavar="DIR", type=_folder, help="a new folder, or one with the weights")
    init.add_argument("--template", choices=TEMPLATES, default=DEFAULT_TEMPLATE, help=f"default {DEFAULT_TEMPLATE}")

    add(commands.plan, "plan")
    check = add(commands.check, "check", model=False)
    check.add_argument("model", metavar="MODEL", nargs="?", default=os.environ.get("HF_MODEL_ID"), help=_MODEL)

    build = add(commands.build, "build")
    build.add_argument("--output", metavar="DIR", type=_folder, help="also copy the deployment to this folder")
    build.add_argument("--no-engine", action="store_true", help="stop at TensorRT-LLM's rank files; print the command")

    build.add_argument(
        "--samples", metavar="N", type=_number(int, 1, 32), help="show N held-out prompts with both models' answers"
    )

    generate = add(commands.generate, "generate")
    generate.add_argument("--prompt", metavar="TEXT", required=True)
    generate.add_argument("--chat", action="store_true", help="send the prompt as a user's message")
    generate.add_argument(
        "--max-new-tokens", metavar="N", type=_number(int, 1, 1_000_000), default=30, help="default 30"
    )

    serve = add(commands.serve, "serve")
    serve.add_argument("--port", metavar="N", type=_number(int, 1, 65_535), default=8080, help="default 8080")
    serve.add_argument("--djl-home", metavar="DIR", type=_folder, help="use this DJL Serving installation")

    pack = add(commands.pack, "pack")
    pack.add_argument("--output", metavar="DIR", type=_folder, required=True)
    pack.add_argument("--built", action="store_true", help="pack the quantized checkpoint, not the weights and text")

    _add_endpoint_flags(add(commands.deploy, "deploy", model=False), add(commands.delete, "delete", model=False))

    add(commands.compare, "compare")
    evaluate = add(commands.evaluate, "evaluate", model=False)
    evaluate.add_argument(
        "candidate", metavar="CANDIDATE", help="a checkpoint's folder or Hub id, or an endpoint's URL"
    )
    evaluate.add_argument("--original", dest="model", metavar="MODEL", required=True, help=_MODEL)
    evaluate.add_argument("--model", dest="name", metavar="NAME", help="of the endpoint's models; default its first")
    verify = add(commands.verify, "verify", model=False)
    verify.add_argument("folder", metavar="FOLDER", type=_folder, help="a deployment, a packed folder or a cache")
    add(commands.neo, "neo", model=False)

    prebuild = add(commands.prebuild, "prebuild", model=False)
    prebuild.add_argument("matrix", metavar="MATRIX.json", type=Path, help="models, each with a list of configurations")
    prebuild.add_argument("--dry-run", action="store_true", help="plan every entry and build none")

    cache = top.add_parser("cache", help="List or prune the build cache.").add_subparsers(
        required=True, metavar="ACTION"
    )
    listing = add(commands.cache_list, "list", cache, model=False)
    prune = add(commands.cache_prune, "prune", cache, model=False)
    for command in (listing, prune):
        command.add_argument(
            "model", metavar="MODEL", nargs="?", default=".", help="a model, a cache folder or s3://...; default ."
        )
    choice = prune.add_mutually_exclusive_group()
    choice.add_argument("--all", action="store_true", help="every entry, the current one and the bucket's included")
    choice.add_argument("--older-than", metavar="DAYS", type=_number(float, 0, 100_000), help="the bucket's included")
    choice.add_argument("--key", action="append", default=[], help="this entry, by the start of its key; repeatable")
    prune.add_argument("--dry-run", action="store_true", help="show what would go")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. 0: done; 2: the request or its input is wrong; 3: the quality limit was missed; 1: the rest."""
    logs.configure()
    argv = list(sys.argv[1:] if argv is None else argv)
    as_json = "--json" in argv
    try:
        arguments = make_parser().parse_args(argv)
        as_json = arguments.json
        with _interrupted_by_sigterm(), _stdout_to_stderr() if as_json else contextlib.nullcontext():
            result = commands.run(arguments)
    except KeyboardInterrupt:
        result = _failure("Interrupted; the same command goes on from what is saved in the cache", 1)
    except Exception as error:
        if not logs.is_explained(error):
            logger.exception("Unexpected failure")
        result = _failure(logs.one_line(error), error.exit_status if isinstance(error, NeoError) else 1)
    if result is None:
        return 0
    # A reader such as `head` may have left already.
    with contextlib.suppress(BrokenPipeError):
        if text := json.dumps(result.data, indent=2) if as_json else result.text:
            encoding = sys.stdout.encoding or "utf-8"
            print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    if result.error:
        logger.error("%s", result.error)
    return result.status


def _failure(message: str, status: int) -> commands.Result:
    return commands.Result({"error": message, "exit_status": status}, "", status, message)


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Keep stdout for the JSON, whatever a library or a child process prints meanwhile."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


@contextlib.contextmanager
def _interrupted_by_sigterm() -> Iterator[None]:
    """`docker stop` should clean up as Ctrl-C does."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
