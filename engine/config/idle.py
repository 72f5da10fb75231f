"""Names the keywords that do nothing in a run. They get a warning, since programs that give them must keep running."""

from collections.abc import Iterator

from pretrain_engine.config.keywords import Settings
from pretrain_engine.config.table import TABLE
from pretrain_engine.config.table.rows import Effect, Values, default_of


def idle_keywords(s: Settings, processes: int | None, *, is_gpu: bool) -> Iterator[str]:
    """A warning for each. A keyword that has its default asks for nothing."""
    values = Values(s, processes, is_gpu)
    for name in sorted(s.explicit):
        row, value = TABLE[name], getattr(values, name)
        if value == default_of(name):
            continue
        unmet = row.unmet(values)
        if row.instead:
            restates = row.effect is Effect.NONE and row.when and not unmet
            if not restates:
                yield f"{name}={value!r} has no effect: {row.instead}."
        elif unmet:
            yield f"{name}={value!r} has no effect without {unmet[0].words}."
