"""Names the keywords that do nothing in a run. They get a warning, since programs that give them must keep running."""

from collections.abc import Iterator

from pretrain_engine.config.keywords import Settings
from pretrain_engine.config.table import TABLE
from pretrain_engine.config.table.rows import Effect, Values, default_of


def idle_keywords(s: Settings, processes: int | None, *, is_gpu: bool) -> Iterator[str]:
    """A warning for each. A keyword that has its default asks for nothing."""
    values = Values(s, processes, is_gpu)
    for name in sorted(s.explicit):
        row = TABLE[name]
        value = getattr(values, name)
        if value == default_of(name):
            continue
        unmet = row.unmet(values)
        if row.instead:
            restates = row.effect is Effect.NONE and row.when and not unmet
            if not restates:
                yield f"{name}={value!r} has no effect: {row.instead}."
        elif unmet:
            yield f"{name}={value!r} has no effect without {unmet[0].words}."
    yield from _unscored_groups(values)


def _unscored_groups(run: Values) -> Iterator[str]:
    """Megatron scores a group of experts by its best `topk // group_topk`, and that can be none."""
    chosen = run.moe_router_group_topk
    topk = run.moe_router_topk or 2
    if chosen and not TABLE["moe_router_group_topk"].unmet(run) and topk < chosen < (run.moe_router_num_groups or 0):
        yield (
            f"moe_router_group_topk={chosen} is above moe_router_topk={topk}, so every group scores 0 and all tokens "
            "go to the same groups. Lower the one, or raise the other."
        )
