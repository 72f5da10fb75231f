"""QK-clip, of Kimi K2: its keywords, which are Megatron's flags. `logit_clipping.py` carries them out."""

from collections.abc import Iterator

from pretrain_engine.config import registry, value_types
from pretrain_engine.config.errors import Problem
from pretrain_engine.config.keywords import Settings
from pretrain_engine.config.table import conditions
from pretrain_engine.config.table.rows import training

_CLIPS = conditions.setting("qk_clip", True, qk_clip_threshold=0.01)


def clipping_reaches_the_logits(s: Settings) -> Iterator[Problem]:
    if not s.value("qk_clip"):
        return
    for name in ("qk_l2_norm", *(() if s.value("multi_latent_attention") else ("qk_layernorm",))):
        if s.value(name):
            cause = f"qk_clip=True scales the projections of queries and keys, which {name}=True would undo."
            yield Problem(cause, "Keep one of them.", keywords=["qk_clip", name])
    if s.layer_graphs:
        cause = f"qk_clip=True watches each call of attention, which cuda_graph_impl={s.cuda_graphs!r} only replays."
        yield Problem(cause, "Keep one of them.", keywords=["cuda_graph_impl", "qk_clip"])


registry.add(
    rows={
        "qk_clip": training(True, beside={"qk_clip_threshold": 0.01}),
        "qk_clip_threshold": training(0.02, when=_CLIPS, range=value_types.Positive),
        "qk_clip_alpha": training(0.9, when=_CLIPS, range=value_types.Share),
    },
    checks=[clipping_reaches_the_logits],
)
