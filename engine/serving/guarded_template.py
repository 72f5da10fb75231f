"""A chat template for vLLM and SGLang that refuses a request which spells a token of its format.

They encode the rendered text whole, so a typed end of turn would be a real one. The built-in server keeps it as text.
"""

import json
import re
from pathlib import Path
from typing import Any

from pretrain_engine.data.chat.template import ChatTemplate

# The parts of a turn are also looked at joined, as a template may join them. It has no loop over a turn's content,
# from which both servers would conclude that the template wants parts.
_GUARD = """\
{%- set typed = namespace(texts=[messages | string, tools | string, documents | string]) %}
{%- for turn in messages if turn.content is iterable and turn.content is not string and turn.content is not mapping %}
{%- set parts = turn.content | map(attribute="text", default="") %}
{%- set typed.texts = typed.texts + [parts | map("trim") | join] %}
{%- endfor %}
{%- for token in TOKENS if token in typed.texts | join(" ") %}
{{- raise_exception("The request spells the control token " ~ token ~ ", which this server cannot keep as text.") }}
{%- endfor %}
"""
_ESCAPE_OR_TAG = re.compile(r"""\{#.*?#\}|\{[{%](?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|.)*?[%}]\}|\\n""", re.DOTALL)


def write_guarded_template(tokenizer: Any, folder: Path) -> str | None:
    """Its file. None for transformers' tokenizer without a template."""
    template = ChatTemplate.of(tokenizer)
    if not template:
        return None
    source = template.source.removesuffix("\n")  # as Jinja does
    if template.source_for_tools:
        for_tools = template.source_for_tools.removesuffix("\n")
        source = "{% if tools %}\n" + for_tools + "{#+ #}{% else %}\n" + source + "{#+ #}{% endif %}"
    guard = _GUARD.replace("TOKENS", json.dumps(template.turn_tokens, ensure_ascii=False))
    file = folder / "guarded_template.jinja"
    file.write_text(_safe_from_sglang(guard + source), encoding="utf-8")
    return str(file)


def _safe_from_sglang(source: str) -> str:
    """It strips line ends from the file, and makes one of each backslash and n, also where Jinja would not."""

    def rewritten(match: re.Match[str]) -> str:
        if match[0] == "\\n":  # outside of any tag
            return "\\{##}n"
        return match[0].replace("\\\\", "\\x5c")

    return _ESCAPE_OR_TAG.sub(rewritten, source) + "{#+ #}"
