"""Samples text from a checkpoint, a Hugging Face folder or a hub id, with transformers' generation."""

import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import transformers

from pretrain_engine.checkpoints import folders, foreign
from pretrain_engine.checkpoints.metadata import CheckpointMetadata
from pretrain_engine.config.errors import ConfigError, Problem
from pretrain_engine.data.tokenizer import explain_failure, load_tokenizer
from pretrain_engine.hf.evidence_check import require_the_trained_model
from pretrain_engine.hf.export import export


def _load(name: str, source: str) -> Any:
    try:
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            name,
            dtype="auto" if torch.cuda.is_available() else torch.float32,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # for the report to name them
        )
    except Exception as error:  # of many kinds, from several libraries
        raise ConfigError(explain_failure("model", source, error)) from error
    unfit = sorted([*report["missing_keys"], *(each[0] for each in report["mismatched_keys"])])
    if unfit:
        raise ConfigError(
            Problem(
                f"{source} has no fitting weights for {', '.join(unfit[:3])}.",
                "Check that its files are complete, and that its config.json belongs to them.",
            )
        )
    # Its own settings, such as a penalty on repeats, would act beside the options.
    model.generation_config = transformers.GenerationConfig(eos_token_id=model.generation_config.eos_token_id)
    return model


def generate(source: str, prompt: str, *, max_new_tokens: int, temperature: float, top_p: float, seed: int) -> str:
    """The prompt and its continuation. A temperature of 0 takes the likeliest token each time."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    path = Path(source).expanduser()
    is_ours = not foreign.is_hugging_face(source)
    with ExitStack() as stack:
        name = str(path) if path.exists() else source
        if is_ours:
            checkpoint = folders.require(path)
            if CheckpointMetadata.read(checkpoint).tokenizer is None:
                raise ConfigError(
                    Problem(f"{checkpoint} has no Hugging Face tokenizer.", "Export it, and add one to that folder.")
                )
            name = stack.enter_context(tempfile.TemporaryDirectory())
            export(checkpoint, Path(name))
        model = _load(name, source)
        if is_ours:
            require_the_trained_model(checkpoint, model)
        tokenizer = load_tokenizer(name)

        # `prepare` adds no start token, so a model trained here has seen none.
        ids = tokenizer.backend.encode(prompt, add_special_tokens=not is_ours) or [tokenizer.identity["eod"] or 0]
        context = getattr(model.config, "max_position_embeddings", None) or len(ids) + max_new_tokens
        if len(ids) >= context:
            raise ConfigError(
                Problem(f"The prompt has {len(ids)} tokens, and the model's context is {context}.", "Shorten it.")
            )
        device = "cuda" if torch.cuda.is_available() else "cpu"
        inputs = torch.tensor([ids], device=device)
        sampling = {"do_sample": True, "temperature": temperature, "top_p": top_p, "top_k": 0}
        torch.manual_seed(seed)
        output = model.to(device).generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=min(max_new_tokens, context - len(ids)),
            pad_token_id=tokenizer.identity["eod"],
            **(sampling if temperature else {"do_sample": False}),
        )
    return str(tokenizer.backend.decode(output[0], skip_special_tokens=True))
