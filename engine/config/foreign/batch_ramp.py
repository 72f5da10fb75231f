"""The `rampup_batch_size` of NeMo and of earlier Megatron releases, as a `step_batch_size_schedule`."""

from pretrain_engine.config.errors import Problem
from pretrain_engine.config.foreign.translation import Translation

_MOST_SIZES = 10_000


def ramp_the_batch(job: Translation) -> None:
    """From its start, the batch grows by the increment at even intervals, and is whole after that many samples."""
    if not (job.ramp and {"seq_length", "global_batch_size"} <= job.keywords.keys()):
        return
    setting, ramp = job.ramp
    whole = job.keywords["global_batch_size"]
    is_well_formed = len(ramp) == 3 and all(isinstance(each, int) and each > 0 for each in ramp)
    start, increment, samples = ramp if is_well_formed else (whole + 1, 1, 0)
    raises, rest = divmod(whole - start, increment)
    if rest or not 0 <= raises <= _MOST_SIZES:
        cause = f"{setting} {ramp} does not lead to a batch of {whole} in at most {_MOST_SIZES:,} raises."
        job.lacks(Problem(cause, "Give the first size, the increment, and the samples that the ramp takes."))
        return
    if not raises:
        return
    sizes = {0: start}
    for number in range(1, raises + 1):
        from_samples = -(-number * samples // raises)
        sizes[from_samples * job.keywords["seq_length"]] = start + number * increment
    job.keywords["step_batch_size_schedule"] = " ".join(f"{tokens}:{size}" for tokens, size in sizes.items())
    del job.keywords["global_batch_size"]
