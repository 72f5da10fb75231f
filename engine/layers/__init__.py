"""The torch modules of those parts of a model that Megatron lacks, or has only with Transformer Engine."""
