"""Looks for changes to token files as a run starts, as far as that takes little reading.

What is too large for that is checked block by block as it is read. So this decides only how early a change shows.
"""

from collections.abc import Iterable, Iterator

from pretrain_engine.config.errors import Problem
from pretrain_engine.data.streams import FileStream

# Bytes that a start reads, over all the files of a stage.
OF_ANY_FILES = 2**28
OF_REWRITTEN_FILES = 2**32  # those that are newer than their checksums: edited, or copied in that order


def inspect(files: Iterable[FileStream], *, accepts_changes: bool = False) -> Iterator[Problem]:
    """Files without checksums get their hash here. With `accepts_changes`, changed ones are then read as they are."""
    left = {False: OF_ANY_FILES, True: OF_REWRITTEN_FILES}
    for file in files:
        is_rewritten = file.is_newer_than_its_checksums()
        if file.size <= left[is_rewritten]:
            left[is_rewritten] -= file.size
            changed = file.hash_all()
            if changed and not accepts_changes:
                yield file.change_in(changed)
        elif is_rewritten and accepts_changes:
            file.forget_its_checksums()
        elif file.has_other_lengths():
            yield file.change_in(".idx")
        elif file.lacks_its_checksums():
            yield Problem(
                f"{file.name}.checksums is missing or cut short, and {file.name}.bin is too large to check without it.",
                f'Copy it too. To read the tokens unchecked, remove "checksums" from {file.name}.json.',
            )
