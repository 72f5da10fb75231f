"""A row for each keyword and each Megatron flag that the engine takes: what it changes, when, and values to try.

The checks, the reference page, `check`, the tests and the seeded sweep all read it. A flag without a row is refused.
The model's parts and the optimizers add their own rows, through `config/registry.py`.
"""

from pretrain_engine.config.table import provider_rows, run_rows, speed_rows, training_rows
from pretrain_engine.config.table.rows import Effect, Row

TABLE: dict[str, Row] = {
    **training_rows.ROWS,
    **speed_rows.ROWS,
    **run_rows.ROWS,
    **provider_rows.ROWS,
}


def is_model_keyword(name: str) -> bool:
    return name in TABLE and TABLE[name].effect is Effect.MODEL
