"""A tiny GSPO run."""

import zlib
from pathlib import Path

from pretrain_engine import GSPOEngine
from tests.runs import SHAPE, metric

PROMPTS = [
    {"prompt": text, "label": n} for n, text in enumerate(["the cat", "a", "red dog sees the river", "never", "a bird"])
]
MOE = {"num_experts": 4, "moe_ffn_hidden_size": 16}


def keywords(corpus, **more):
    model = {name: value for name, value in SHAPE.items() if name not in ("train_iters", "lr_decay_iters")}
    rollouts = {"num_rollout": 2, "rollout_batch_size": 2, "n_samples_per_prompt": 4, "rollout_max_response_len": 6}
    own = {"tokenizer_model": str(corpus / "tokenizer"), "global_batch_size": 4, "lr": 1e-3, "init_method_std": 0.1}
    return model | rollouts | own | {"seq_length": 24, "max_position_embeddings": 24} | more


def arbitrary(sample):
    return zlib.crc32(sample.response.encode()) % 100 / 100


def gspo(folder, given, prompts=PROMPTS, reward=arbitrary, **more):
    places = {"tensorboard_dir": Path(folder, "logs"), "save": Path(folder, "save")}
    return GSPOEngine(prompts, reward, **places | given | more).run()


def course(folder):
    """What two runs of the same training share."""
    of_rollouts = ("iteration", "reward", "response_length", "clipped_share", "weights_version")
    steps = {key: metric(folder, key) for key in ("loss", "grad_norm")}
    return steps | {key: metric(folder, key, "rollout") for key in of_rollouts}
