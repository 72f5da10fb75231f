"""Mappings between our checkpoints and Hugging Face's configs and tensors."""
