"""A provider of Megatron's own `GPTModel`, as the keywords describe it."""

from megatron.training import get_args

from pretrain_engine.models.stock import stock_gpt


def stock_model(pre_process, post_process, vp_stage=None, config=None, pg_collection=None):
    stage = {"pre_process": pre_process, "post_process": post_process, "vp_stage": vp_stage}
    return stock_gpt(get_args(), config, pg_collection, **stage)
