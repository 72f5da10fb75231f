"""What rollouts add to a plan: a generator must hold the whole model."""

from dataclasses import replace

from pretrain_engine.objectives.gspo.keywords import RolloutLaunch, RolloutSettings
from pretrain_engine.planning.plan import Plan
from pretrain_engine.planning.wording import size

_SCOPE = "Tokens, memory and times are for responses that fill seq_length. The times leave out the rollouts."


def with_rollouts(plan: Plan, r: RolloutSettings, launch: RolloutLaunch) -> Plan:
    if r.urls and not launch.rollout_devices:  # the servers are someone else's to size
        return replace(plan, warnings=[*plan.warnings, _SCOPE])
    first_stage = plan.stages[0]
    weights = plan.parameters * first_stage["weights"] // first_stage["parameters"]
    if launch.rollout_devices:
        needed = weights // launch.rollout_devices
        held = f"Each of a rollout server's {launch.rollout_devices} devices holds {size(needed)} of weights"
        fix = "Raise launch.rollout_devices."
    else:
        lasting = max(stage["weights"] + stage["gradients"] + stage["optimizer"] for stage in plan.stages)
        needed = lasting + weights
        held = f"To generate, each device holds a whole copy of the weights, {size(weights)}, beside {size(lasting)}"
        fix = "Use servers: launch.rollout_devices, or rollout_urls."
    left = plan.usable_memory - needed
    if left > 0:
        verdict = f"leaves {size(left)} for keys and values."
    else:
        verdict = f"does not fit. {fix}"
    return replace(plan, fits=plan.fits and left > 0, warnings=[*plan.warnings, _SCOPE, f"{held}, which {verdict}"])
