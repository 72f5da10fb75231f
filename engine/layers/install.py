"""Gives a provider's model the modules that the keywords ask for, and that Megatron's specs have not built."""

from typing import Any

from megatron.core.models.gpt import GPTModel

from pretrain_engine.config.errors import ConfigError, Problem
from pretrain_engine.config.keywords import Settings
from pretrain_engine.layers import delta_net, latent_attention, mtp, norms, positions
from pretrain_engine.layers.stage import Stage
from pretrain_engine.models.keywords import complete
from pretrain_engine.models.part import DEFAULTS
from pretrain_engine.models.spec import ModelSpec

# Kinds of attention come first, since the others change whichever a layer has.
_INSTALLERS = (
    delta_net.install,
    latent_attention.install,
    norms.install,
    positions.install_local_rope,
    positions.install_embedding_scale,
)
_OURS_ALONE = ("norm_placement", "qk_layernorm_across_heads", "rotary_base_local", "scale_embeddings", "mtp_num_layers")
_ALSO_MEGATRONS = ("multi_latent_attention", "experimental_attention_variant")  # a user's provider may read them itself


def add_modules(built: Any, s: Settings, mtp_loss: mtp.MtpLoss | None) -> None:
    """Call it inside the run's kernel set, before the first weights are drawn again."""
    asked = [name for name in (*_OURS_ALONE, *_ALSO_MEGATRONS) if s.value(name) and s.value(name) != DEFAULTS[name]]
    if not asked:
        return
    gpt = next((module for module in built.modules() if isinstance(module, GPTModel)), None)
    if gpt is None or gpt.config.num_layers != s.num_layers:
        if asked[0] in _OURS_ALONE:
            cause = f"{asked[0]} acts in a GPTModel of num_layers={s.num_layers}, and the provider builds none."
            raise ConfigError(Problem(cause, "Remove it, or compute it in your model.", keywords=[asked[0]]))
        return
    keywords = s.as_keywords() | {"vocab_size": gpt.vocab_size}
    stage = Stage(gpt, s, complete(keywords), ModelSpec.of(keywords))
    mtp.install(stage, mtp_loss)
    for install in _INSTALLERS:
        install(stage)
    if not mtp_loss:
        mtp.freeze(stage)
