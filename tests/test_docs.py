"""Checks the manual: its links resolve, it names every option and flag, and its messages exist."""

import argparse
import ast
import re
from collections.abc import Iterator
from pathlib import Path

import pytest

from djl_neo.cli import make_parser
from djl_neo.settings.options import Options

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose(page: Path) -> str:
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)


def first_column(page: Path) -> str:
    return " ".join(re.findall(r"^\| ([^|]+)", prose(page), flags=re.MULTILINE))


def anchors(page: Path) -> set[str]:
    """As GitHub derives them from the headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_every_option_has_a_row():
    first_cells = first_column(ROOT / "docs/options.md")
    assert not [name for name in Options.model_fields if f"`{name}`" not in first_cells]


def commands_and_flags(parser: argparse.ArgumentParser) -> Iterator[str]:
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, command in action.choices.items():
                yield name
                yield from commands_and_flags(command)
        elif action.option_strings and action.dest != "help":
            yield action.option_strings[0]


def test_every_command_and_flag_is_described():
    words = set(re.findall(r"[\w-]+", " ".join(re.findall(r"`([^`]+)`", prose(ROOT / "docs/commands.md")))))
    assert not set(commands_and_flags(make_parser())) - words


def test_troubleshooting_quotes_messages_that_exist():
    trees = (ast.parse(file.read_text(encoding="utf-8")) for file in (ROOT / "djl_neo").rglob("*.py"))
    constants = (node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    strings = "\n".join(value for value in constants if isinstance(value, str))
    quoted = re.findall(r"`([^`]+)`", first_column(ROOT / "docs/troubleshooting.md"))
    assert quoted
    assert not [message for message in quoted if message not in strings]
