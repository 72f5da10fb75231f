"""On chats, a user's code gets every token's loss, also where the mask that it has passed is 0."""

import pytest
import torch.nn.functional as F

from pretrain_engine.models.gpt import GPT
from pretrain_engine.providers import get_batch, gpt_forward_step, gpt_model_provider
from tests.data.chats import conversations, write_chats
from tests.runs import metric, run
from tests.training.test_fine_tuning import FORMAT, STEP


def of_all_tokens(losses):
    return losses.mean(), {}


def from_the_logits(batches, model):
    batch = get_batch(batches)
    logits = model(batch["tokens"], batch["position_ids"], batch["attention_mask"])
    return F.cross_entropy(logits.transpose(1, 2), batch["labels"], reduction="none"), of_all_tokens


def passing_the_mask(batches, model):
    batch = get_batch(batches)
    inputs = batch["tokens"], batch["position_ids"], batch["attention_mask"]
    return model(*inputs, labels=batch["labels"], loss_mask=batch["loss_mask"]), of_all_tokens


def around_the_built_in_step(batches, model):
    return gpt_forward_step(batches, model)[0], of_all_tokens


@pytest.fixture
def on_chats(on_text):
    data = {"data_path": write_chats("chats.jsonl", conversations(9)), "max_position_embeddings": 192}
    return on_text | FORMAT | STEP | data | {"save": None}


def test_a_users_forward_step_may_weigh_the_prompt_too(on_chats):
    steps = (from_the_logits, passing_the_mask, around_the_built_in_step)
    courses = []
    for step in steps:
        run(step.__name__, on_chats, forward_step=step)
        courses.append(metric(step.__name__) + metric(step.__name__, "grad_norm"))
    assert courses[1:] == [pytest.approx(courses[0], rel=1e-5)] * 2


def test_a_users_model_sees_the_prompts_losses(on_chats):
    smallest = []

    class Looking(GPT):
        def forward(self, *args, **kwargs):
            losses = super().forward(*args, **kwargs)
            smallest.append(losses.min().item())
            return losses

    def provider(pre_process=True, post_process=True):
        model = gpt_model_provider(pre_process, post_process)
        model.__class__ = Looking
        return model

    run(".", on_chats, model_provider=provider)
    assert min(smallest) > 1
