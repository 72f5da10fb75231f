"""The last steps of every translation: it loses what is idle or usual, and is checked as any recipe is."""

from collections.abc import Mapping
from typing import Any

from pretrain_engine.config.defaults import dependent_defaults
from pretrain_engine.config.errors import ConfigError, Problem, collect_into, raise_if_any
from pretrain_engine.config.flag_checks import lacks_its_switch
from pretrain_engine.config.foreign.batch_ramp import ramp_the_batch
from pretrain_engine.config.foreign.overrides import applied_to_keywords
from pretrain_engine.config.foreign.translation import IDLE, Translation
from pretrain_engine.config.keywords import KEYWORDS, Settings
from pretrain_engine.config.launch_options import LaunchOptions
from pretrain_engine.config.resolve import Request
from pretrain_engine.config.table import TABLE, is_model_keyword
from pretrain_engine.config.table.rows import Effect, Reach, default_of
from pretrain_engine.config.unavailable import is_only_for_speed

_SWITCHES = [  # of the keywords that start so
    ("moe_", "num_experts"),
    ("fp8", "te_fp8"),
    ("profile_", "profile"),
    ("wandb_", "wandb_project"),
    ("save_interval", "save"),
    ("keep_", "save"),
]
# They stay also with their default. For the last, the engine's own is not Megatron's.
_WORTH_SEEING = ("lr", "seq_length", "weight_decay", "fp8_recipe")
_MAY_BE_UNAVAILABLE = """
    transformer_impl distributed_backend cuda_graph_impl moe_token_dispatcher_type overlap_moe_expert_parallel_comm
    wandb_project
""".split()


def finish(job: Translation, overrides: Mapping[str, Any]) -> None:
    """`overrides` are our own keywords, and win. Raises one ConfigError with all that is refused."""
    if job.has_gaps:
        raise ConfigError(*job.problems)
    job.keywords = {name: value for name, value in job.keywords.items() if value is not None}
    if "stages" not in job.keywords and not job.keywords.keys() & {"lr_decay_iters", "lr_decay_samples"}:
        job.keywords["lr_decay_iters"] = None  # the end of the run, and not the engine's 320,000
    if job.keywords.get("num_experts") and job.keywords.get("tp", 1) > 1:
        job.keywords["sp"] = True  # which experts need here. It is a matter of layout alone
    applied_to_keywords(job, overrides)
    ramp_the_batch(job)
    _drop_the_idle(job, kept=overrides)
    _drop_the_usual(job, kept=overrides)
    problems = _problems_beyond_speed(job, kept=overrides)
    with collect_into(problems):
        LaunchOptions.read(job.launch)
    raise_if_any([*job.problems, *problems])
    if any(name in _MAY_BE_UNAVAILABLE or _is_for_te(name) for name in job.keywords):
        job.keywords.setdefault("skip_unavailable", True)
    job.keywords = {name: job.keywords[name] for name in sorted(job.keywords, key=_place)}


def _drop(job: Translation, name: str, reason: str) -> None:
    del job.keywords[name]
    if name in job.spellings:
        job.leave_out(job.spellings[name], reason)


def _drop_the_idle(job: Translation, kept: Mapping[str, Any]) -> None:
    """Other trainers pass over a setting whose switch is off, where the engine would refuse it."""
    if job.keywords.keys() & {"load", "pretrained_checkpoint"} and "num_layers" not in job.keywords:
        return  # the checkpoint may bring the switch
    for name in [name for name in job.keywords if name in TABLE and name not in kept]:
        if _is_idle(name, dependent_defaults(job.keywords, own_data=False) | job.keywords):
            _drop(job, name, IDLE)


def _is_idle(name: str, values: Mapping[str, Any]) -> bool:
    if any(name.startswith(prefix) and name != switch and not values.get(switch) for prefix, switch in _SWITCHES):
        return True
    if name == "sp":
        return bool(values.get("tp", 1) == 1)
    row = TABLE[name]
    return (row.effect is Effect.NONE and not row.when) or lacks_its_switch(name, values) is not None


def _drop_the_usual(job: Translation, kept: Mapping[str, Any]) -> None:
    """What the engine would choose anyway."""
    inherits = job.keywords.keys() & {"load", "pretrained_checkpoint"}
    for name in [name for name in job.keywords if name in TABLE and name not in (*kept, *_WORTH_SEEING)]:
        if name == "lr_decay_iters" or (inherits and name in KEYWORDS and is_model_keyword(name)):
            continue
        others = {each: value for each, value in job.keywords.items() if each != name}
        following = dependent_defaults(others, own_data=False)
        changes_others = dependent_defaults(job.keywords, own_data=False).items() - following.items()
        if job.keywords[name] == following.get(name, default_of(name)) and not changes_others:
            del job.keywords[name]


def _problems_beyond_speed(job: Translation, kept: Mapping[str, Any]) -> list[Problem]:
    """A setting for speed that the engine would refuse in this job is left out."""
    while True:
        problems: list[Problem] = []
        with collect_into(problems):
            Request(_without_waiting(job.keywords), is_for_this_machine=False)
        dispensable = (
            (name, problem)
            for problem in problems
            for name in problem.keywords
            if name in job.keywords and name not in kept and is_only_for_speed(name)
        )
        name, problem = next(dispensable, (None, None))
        if not (name and problem):
            return problems
        _drop(job, name, problem.cause.removesuffix("."))


def _without_waiting(keywords: dict[str, Any]) -> dict[str, Any]:
    """With a checkpoint, the checks of the model would wait until that is read."""
    start = keywords.get("load") or keywords.get("pretrained_checkpoint")
    if not start or "num_layers" not in keywords or "tokenizer_type" not in keywords:
        return keywords
    return {"save": start} | keywords | {"load": None, "pretrained_checkpoint": None}


def _is_for_te(name: str) -> bool:
    return is_only_for_speed(name) and TABLE[name].reach is Reach.TE


def _place(name: str) -> tuple[int, int]:
    """The model comes first, then its training, the layout and the files."""
    declared = list(Settings.__dataclass_fields__)
    in_the_manual = list(KEYWORDS).index(name) if name in declared else len(KEYWORDS)
    return list(Effect).index(TABLE[name].effect), in_the_manual
