"""An OpenAI-compatible endpoint for a checkpoint, from a server that another project keeps."""
