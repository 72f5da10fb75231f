"""Parses YAML within limits. With aliases, a dozen lines can stand for billions of values."""

from typing import Any

import yaml

from pretrain_engine.config.errors import Problem

MOST_VALUES = 200_000
MOST_CHARACTERS = 2**24
DEEPEST = 20


class TooLarge(Exception):
    """Its arguments are a cause, which continues a sentence that names the YAML, and a fix."""

    def problem(self, subject: str) -> Problem:
        cause, fix = self.args
        return Problem(f"{subject} {cause}", fix)


def composed(content: str | bytes) -> Any:
    """Its tree of nodes, with every scalar as text, or None if it is empty."""
    too_deep = TooLarge(
        f"nests values more than {DEEPEST} deep, or has one that holds itself.", "Remove the alias, or flatten it."
    )
    try:
        root = yaml.compose(content, yaml.BaseLoader)
    except RecursionError:
        raise too_deep from None
    values = 0
    characters = 0
    waiting = [(root, 0)]
    while waiting:
        node, depth = waiting.pop()
        children = []
        if isinstance(node, yaml.ScalarNode):
            characters += len(node.value)
        elif isinstance(node, yaml.SequenceNode):
            children = node.value
        elif isinstance(node, yaml.MappingNode):
            children = [part for pair in node.value for part in pair]
        values += len(children)
        if depth > DEEPEST + 1:
            raise too_deep
        if values > MOST_VALUES or characters > MOST_CHARACTERS:
            raise TooLarge(
                f"has more than {MOST_VALUES:,} values or {MOST_CHARACTERS:,} characters with its aliases written out, "
                "which is the limit.",
                "Remove the aliases that repeat other aliases.",
            )
        waiting += [(child, depth + 1) for child in children]
    return root
