"""The plan of a whole run, from those of its stages."""

from dataclasses import replace
from typing import Any

from pretrain_engine.config.errors import Problem, collect_into, raise_if_any
from pretrain_engine.config.keywords import Settings
from pretrain_engine.config.stages import problems_of_stages
from pretrain_engine.planning.plan import Plan, make_plan


def plan_stages(
    stages: list[Settings], vocab_size: int, devices: int | None, device: str | float, notes: list[str]
) -> Plan:
    if not stages[0].stages:
        return make_plan(stages[0], vocab_size, devices, device, notes)
    plans = []
    problems: dict[str, list[Problem]] = {str(s.stage): [] for s in stages}
    for s in stages:
        with collect_into(problems[str(s.stage)]):
            plans.append(make_plan(s, vocab_size, devices, device, notes))
    raise_if_any(problems_of_stages(problems))

    warnings = {str(s.stage): list(map(Problem, plan.warnings)) for s, plan in zip(stages, plans, strict=True)}
    whole = replace(
        max(plans, key=_peak),
        tokens=sum(plan.tokens for plan in plans),
        data=_data_of(plans),
        flops=sum(plan.flops for plan in plans),
        fits=all(plan.fits for plan in plans),
        warnings=list(map(str, problems_of_stages(warnings))),
        unused=[line for line in plans[0].unused if all(line in plan.unused for plan in plans)],
        first_lr=plans[0].first_lr,
        last_lr=plans[-1].last_lr,
        training_stages=[_row(s, plan) for s, plan in zip(stages, plans, strict=True)],
    )
    if not whole.run_seconds or not whole.run_seconds_range:
        return whole
    seconds = sum(plan.run_seconds or 0 for plan in plans)
    scaled = [end * seconds / whole.run_seconds for end in whole.run_seconds_range]
    return replace(whole, run_seconds=seconds, run_seconds_range=scaled)


def _peak(plan: Plan) -> int:
    return max(stage["total"] for stage in plan.stages)


def _row(s: Settings, plan: Plan) -> dict[str, Any]:
    return {
        "stage": s.stage.number,
        "name": s.stage.name,
        "iters": s.stage.steps,
        "tokens": plan.tokens,
        "seq_length": s.seq_length,
        "global_batch_size": s.global_batch_size,
        "first_lr": plan.first_lr,
        "last_lr": plan.last_lr,
        "data": plan.data,
        "layout": plan.layout,
        "memory": _peak(plan),
        "fits": plan.fits,
        "run_seconds": plan.run_seconds,
    }


def _data_of(plans: list[Plan]) -> list[dict[str, Any]]:
    """Each source once, with its share of all the run's tokens, and its epochs in all stages."""
    tokens = sum(plan.tokens for plan in plans)
    sources: dict[str, dict[str, Any]] = {}
    for plan in plans:
        for each in plan.data:
            total = sources.setdefault(each["name"], each | {"share": 0.0, "epochs": 0.0})
            parts = {"share": each["share"] and each["share"] * plan.tokens / tokens, "epochs": each["epochs"]}
            for name, part in parts.items():
                total[name] = None if part is None or total[name] is None else total[name] + part
    return list(sources.values())
