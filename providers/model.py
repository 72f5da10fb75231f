"""The built-in model provider."""

from typing import Any

from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.spec_utils import import_module
from megatron.training import get_args
from megatron.training.argument_utils import core_transformer_config_from_args

from pretrain_engine.runtime.megatron_compat.surgery import for_stock_specs


def gpt_model_provider(
    pre_process: bool = True,
    post_process: bool = True,
    vp_stage: int | None = None,
    config: Any = None,
    pg_collection: Any = None,
) -> Any:
    """One pipeline stage of Megatron's `GPTModel`, as the keywords describe it.

    While a provider runs, Megatron's spec functions give the modules of the run's kernel set.
    """
    args = get_args()
    config = config or core_transformer_config_from_args(args)
    if args.spec:
        spec = import_module(args.spec)
    else:
        spec = get_gpt_decoder_block_spec(
            for_stock_specs(config),
            use_transformer_engine=args.transformer_impl == "transformer_engine",
            qk_l2_norm=args.qk_l2_norm,
            vp_stage=vp_stage,
        )
    return GPTModel(
        config=config,
        transformer_layer_spec=spec,
        vocab_size=args.padded_vocab_size,
        max_sequence_length=args.max_position_embeddings,
        pre_process=pre_process,
        post_process=post_process,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type=args.position_embedding_type,
        rotary_percent=args.rotary_percent,
        rotary_base=args.rotary_base,
        rope_scaling=args.use_rope_scaling,
        rope_scaling_factor=args.rope_scaling_factor,
        seq_len_interpolation_factor=args.rotary_seq_len_interpolation_factor,
        pg_collection=pg_collection or ProcessGroupCollection.use_mpu_process_groups(),
        vp_stage=vp_stage,
    )
