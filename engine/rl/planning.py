"""What rollouts add to a plan: a generator must hold the whole model."""

from dataclasses import replace

from pretrain_engine.config.launch_options import LaunchOptions
from pretrain_engine.config.rollout_keywords import RolloutSettings
from pretrain_engine.planning.plan import Plan
from pretrain_engine.planning.wording import size


def with_rollouts(plan: Plan, r: RolloutSettings, launch: LaunchOptions) -> Plan:
    first, fits = plan.stages[0], True
    weights = plan.parameters * first["weights"] // first["parameters"]
    notes = ["Tokens, memory and times are for responses that fill seq_length. The times leave out the rollouts."]
    if launch.rollout_devices:
        share = weights // launch.rollout_devices
        fits, fix = share < plan.usable_memory, "Raise launch.rollout_devices."
        held = f"Each of a rollout server's {launch.rollout_devices} devices holds {size(share)} of weights"
        left = plan.usable_memory - share
    elif not r.urls:
        lasting = max(stage["weights"] + stage["gradients"] + stage["optimizer"] for stage in plan.stages)
        fits, fix = lasting + weights < plan.usable_memory, "Use servers: launch.rollout_devices, or rollout_urls."
        held = f"To generate, each device holds a whole copy of the weights, {size(weights)}, beside {size(lasting)}"
        left = plan.usable_memory - lasting - weights
    else:
        return replace(plan, warnings=[*plan.warnings, *notes])
    notes.append(
        f"{held}, which leaves {size(left)} for keys and values." if fits else f"{held}, which does not fit. {fix}"
    )
    return replace(plan, fits=plan.fits and fits, warnings=[*plan.warnings, *notes])
