"""Next-token prediction on datasets: the objective of pretraining."""

from typing import TYPE_CHECKING

from pretrain_engine.runtime.provider_calls import Providers
from pretrain_engine.training.objective import BaseObjective

if TYPE_CHECKING:
    from pretrain_engine.training.batch_source import BatchSource
    from pretrain_engine.training.startup import StartedRun


class NextToken(BaseObjective):
    """Its batches are the dataset provider's, and its loss is the forward step's."""

    def batch_source(self, providers: Providers, run: "StartedRun") -> "BatchSource":
        from pretrain_engine.training.datasets import DatasetBatchSource

        return DatasetBatchSource(providers.datasets, run)
