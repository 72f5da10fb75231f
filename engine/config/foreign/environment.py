"""A job's environment variables as `launch.env`. What the job takes from the environment, the recipe takes from there.

Any of them may be a secret, so the recipe has `${NAME}`. The formats' own readers resolve such a variable to a
placeholder, which passes through their interpolation as any text does.
"""

import re
from collections.abc import Mapping

from pretrain_engine.config import variables
from pretrain_engine.config.foreign.translation import Translation

_MARK = "\uf8fe"  # of Unicode's private use
_PLACEHOLDER = re.compile(f"{_MARK}(\\w+){_MARK}")


def placeholder(name: str) -> str:
    return f"{_MARK}{name}{_MARK}"


def has_placeholder(text: str) -> bool:
    return bool(_PLACEHOLDER.search(text))


def keep_references(job: Translation, assignments: Mapping[str, str]) -> None:
    """Also for a secret that stands in the file or among the `KEY=VALUE`s, since a recipe is there to be shared."""
    environment = job.launch.get("env")
    if not environment:
        return
    stated = {name: text for name, text in environment.items() if len(text or "") >= variables.SHORTEST_SECRET}
    stated |= {key.rpartition(".")[2]: text for key, text in assignments.items()}
    secrets = {
        name: text
        for name, text in stated.items()
        if variables.is_named_as_a_secret(name) and text and not has_placeholder(text)
    }
    needed: set[str] = set()
    for key, text in environment.items():
        for name, secret in secrets.items():
            if text == secret or (text and len(secret) >= variables.SHORTEST_SECRET):
                text = text.replace(secret, placeholder(name))
        if text and has_placeholder(text):
            needed.update(_PLACEHOLDER.findall(text))
            environment[key] = variables.Reference(_PLACEHOLDER.sub(r"${\1}", variables.escaped(text)))
    if needed:
        names = ", ".join(sorted(needed))
        job.notes.append(f"launch.env takes {names} from the environment. Export that wherever the recipe is read.")
