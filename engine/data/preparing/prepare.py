"""Text to token data: plans the parts, has them made, and joins them."""

import errno
import hashlib
import json
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import accumulate, batched
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from pretrain_engine.config.errors import ConfigError, Problem
from pretrain_engine.data import token_files
from pretrain_engine.data.chat.template import ChatTemplate
from pretrain_engine.data.preparing.encoders import Definition
from pretrain_engine.data.preparing.giga import Differs
from pretrain_engine.data.preparing.parts import OnProgress, Part, Recipe
from pretrain_engine.data.preparing.workers import available_cores, make_parts
from pretrain_engine.data.text.corpus import NO_TEXT, Corpus, Input, TextFile
from pretrain_engine.data.text.reading import Counts
from pretrain_engine.data.tokenizer import Tokenizer
from pretrain_engine.runtime.files import why_unwritable

_WORTH_GIGATOKEN = 2**22  # bytes of input; loading and trying it takes about a second
# Many small files share a part, since each part is synced to the disk.
_MOST_PARTS = 256
_SMALL_FILE = 2**20


@dataclass(frozen=True, kw_only=True)
class Choices:
    bos: bool = False
    parses_special: bool = False
    shard: tuple[int, int] | None = None  # (I, N)
    workers: int | None = None
    gigatoken: bool = True
    may_spawn: bool = False  # a spawned process runs the main script again, which only our own command allows for


@dataclass(frozen=True)
class Prepared:
    description: dict[str, Any]  # the content of PREFIX.json
    remarks: list[str]


def check_output(prefix: str, *, overwrite: bool) -> None:
    if prefix.endswith("/") or Path(prefix).name in ("", ".."):
        raise ConfigError(
            Problem(f"--output {prefix} is a folder.", f"Add a name for the files, as in {Path(prefix, 'corpus')}.")
        )
    reason = why_unwritable(Path(prefix).parent)
    if reason:
        raise ConfigError(Problem(f"--output {prefix} cannot be written: {reason}.", "Choose another place."))
    if Path(prefix + ".json").exists() and token_files.read_description(prefix) is None:
        raise ConfigError(
            Problem(f"{prefix}.json is a file of yours, and would be replaced.", "Choose another --output.")
        )
    # Beside our description, tokens without an index are what a kill has left.
    for suffix in (".idx",) if Path(prefix + ".json").exists() else (".bin", ".idx"):
        if not overwrite and Path(prefix + suffix).exists():
            raise ConfigError(
                Problem(f"{prefix}{suffix} already exists.", "Choose another --output, or pass --overwrite.")
            )


def prepare(
    corpus: Corpus,
    tokenizer: Tokenizer,
    prefix: str,
    choices: Choices | None = None,
    on_start: Callable[[int], OnProgress] = lambda _bytes: lambda _read, _tokens: None,
) -> Prepared:
    """`on_start` gets the bytes that are left to read, and returns what to tell of the progress."""
    choices = choices or Choices()
    is_chat = corpus.holds_conversations()
    if is_chat and choices.bos:
        cause = "--bos is for plain text. Conversations get the tokens that their chat template gives them."
        raise ConfigError(Problem(cause, "Remove it."))
    definition = Definition.of(tokenizer, bos=choices.bos, parses_special=choices.parses_special or is_chat)
    inputs, every = _shard_of(corpus.inputs, *(choices.shard or (0, 1)))
    is_large = sum(each.size if isinstance(each, TextFile) else _WORTH_GIGATOKEN for each in inputs) >= _WORTH_GIGATOKEN
    tries_gigatoken = choices.gigatoken and is_large and not is_chat and bool(find_spec("gigatoken"))
    template = ChatTemplate.of(tokenizer.backend) if is_chat else None
    recipe = Recipe(definition, corpus.options, every, tries_gigatoken, is_chat, template, tokenizer.chat_markers)
    remarks = []
    with _workplace(prefix) as folder:
        while True:
            parts = [Part.of(group, recipe, folder) for group in _groups(inputs)]
            left = [part for part in parts if part.outcome() is None]
            with suppress(Differs):
                if left:
                    on_progress = on_start(sum(part.size for part in left))
                    workers = choices.workers or available_cores()
                    make_parts(left, recipe, workers, on_progress, may_spawn=choices.may_spawn)
                break
            remarks.append("gigatoken gave other ids than the tokenizer's own, so all was done again without it.")
            recipe = replace(recipe, tries_gigatoken=False)
        kept = len(inputs) - sum(len(part.inputs) for part in left)
        if kept:
            remarks.append(f"Reused {kept:,} of {len(inputs):,} inputs, which an earlier call had finished.")
        outcomes = [part.outcome() or {} for part in parts]
        counts = Counts(left_out=list(corpus.counts.left_out))
        for outcome in outcomes:
            counts.add(Counts(**outcome["counts"]))
        if not choices.shard and not any(outcome["sizes"][".lengths"] for outcome in outcomes):
            raise ConfigError(NO_TEXT.with_advice(" ".join(counts.remarks())))
        unknown = sum(outcome["unknown"] for outcome in outcomes)
        facts = {
            "tokenizer": tokenizer.identity,
            "bos": choices.bos,
            "parses_special_tokens": choices.parses_special,
            "empty_documents": counts.empty,
            "skipped": counts.skipped,
            "unknown_tokens": unknown,
        }
        findings = sum((Counter(outcome.get("findings")) for outcome in outcomes), Counter[str]())
        if is_chat:
            facts["chat"] = {"template": template and template.digest, "predicted_tokens": findings["predicted"]}
        if choices.shard:
            facts["shard"] = {"index": choices.shard[0], "count": choices.shard[1], "of": _name_of(corpus, recipe)}
        files = [(part.file(".ids"), part.file(".lengths")) for part in parts]
        theirs = token_files.set_aside_foreign(prefix)
        if theirs:
            remarks.append(f"Another program's token files are kept as {' and '.join(map(str, theirs))}.")
        masks = [part.file(token_files.MASK) for part in parts] if is_chat else []
        description = token_files.publish_joined(files, prefix, definition.vocab_size, facts, folder, masks)
    if any(outcome["gigatoken"] for outcome in outcomes):
        remarks.append("Encoded with gigatoken, checked against the tokenizer itself.")
    if unknown:
        remarks.append(
            f"Warning: {unknown:,} tokens are the unknown token. The tokenizer does not cover this text. "
            "If the text spells that token, pass --parse-special-tokens."
        )
    remarks += _remarks_on(findings, description["tokens"])
    return Prepared(description, [*counts.remarks(), *remarks])


def _remarks_on(findings: Counter[str], tokens: int) -> Iterator[str]:
    if findings["predicted"]:
        yield f"They are conversations, and {findings['predicted'] / tokens:.1%} of their tokens are predicted."
    if findings["reasoning"]:
        yield f"The chat template leaves out the reasoning of earlier turns in {findings['reasoning']:,}."
    markers = Counter({name.removeprefix("marker "): n for name, n in findings.items() if name.startswith("marker ")})
    if markers:
        yield (
            f"Warning: {markers.total():,} texts hold chat markers such as {markers.most_common(1)[0][0]}, which are "
            "split into pieces like any text. Give conversations as `messages`, or pass --parse-special-tokens."
        )


def _shard_of(inputs: list[Input], index: int, count: int) -> tuple[list[Input], tuple[int, int]]:
    """Consecutive inputs, of about an equal size for each shard. With too few, each takes every N-th document."""
    if len(inputs) < count:
        return inputs, (index, count)
    ends = list(accumulate(each.size or 1 for each in inputs))
    cuts = [0]
    for shard in range(1, count):
        allowed = range(cuts[-1] + 1, len(inputs) - (count - shard) + 1)
        cuts.append(min(allowed, key=lambda cut: abs(ends[cut - 1] * count - ends[-1] * shard)))
        if shard > index:
            break
    return inputs[cuts[index] : [*cuts, len(inputs)][index + 1]], (0, 1)


def _groups(inputs: list[Input]) -> Iterator[tuple[Input, ...]]:
    """By their places alone, so that a file that is mended changes no other group."""
    for run in batched(inputs, max(1, len(inputs) // _MOST_PARTS)):
        is_small = all(isinstance(each, TextFile) and each.size < _SMALL_FILE for each in run)
        yield from [run] if is_small else ((each,) for each in run)


def _name_of(corpus: Corpus, recipe: Recipe) -> str:
    """The same on every machine that prepares a shard of the same corpus, wherever it keeps the files."""
    inputs = [[each.path.name, each.size] if isinstance(each, TextFile) else each.identity for each in corpus.inputs]
    choices = [repr(recipe.options), recipe.definition.bos, recipe.definition.parses_special]
    return hashlib.sha256(json.dumps([inputs, choices]).encode()).hexdigest()[:16]


@contextmanager
def _workplace(prefix: str) -> Iterator[Path]:
    """A hidden folder beside the output. After a failure it stays, if it holds a finished part."""
    folder = Path(prefix).with_name(f".{Path(prefix).name}.partial")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock", timeout=2):
            is_done = False
            try:
                yield folder
                is_done = True
            finally:
                if is_done or not any(folder.glob("*.json")):
                    shutil.rmtree(folder, ignore_errors=True)
    except Timeout:
        raise ConfigError(
            Problem(f"Another `prepare` is writing {prefix}.", "Wait for it, or choose another --output.")
        ) from None
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise ConfigError(
            Problem(
                f"{prefix} could not be written: {error.strerror}.",
                "Make room for twice the tokens' size, and run the same command again, which keeps the inputs that "
                "are finished.",
            )
        ) from error
