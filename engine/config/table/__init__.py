"""A row for each keyword and each Megatron flag that the engine takes: what it changes, when, and values to try.

The checks, the reference page, `check`, the tests and the seeded sweep all read it. A flag without a row is refused.
"""

from pretrain_engine.config.table import model_rows, provider_rows, run_rows, speed_rows, training_rows
from pretrain_engine.config.table.rows import Row

TABLE: dict[str, Row] = {
    **model_rows.ROWS,
    **training_rows.ROWS,
    **speed_rows.ROWS,
    **run_rows.ROWS,
    **provider_rows.ROWS,
}
