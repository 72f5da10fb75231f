"""Draws tokens from transformers' model, one at a time.

The loop is ours because `generate` has defaults of its own, such as the top 50 tokens, and lacks OpenAI's penalties.
"""

import inspect
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import Cache

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0  # 0 takes the likeliest token
    top_p: float = 1.0
    top_k: int = 0  # below 1 means all
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Token:
    """Its log-probabilities are the model's own, before any temperature, penalty or bias."""

    id: int
    logprob: float
    likeliest: list[tuple[int, float]]  # ids at this place, with their log-probabilities


def continuation(
    model: Any, prompt: list[int], sampling: Sampling, generator: torch.Generator, alternatives: int
) -> Iterator[Token]:
    """It never ends by itself."""
    ids = list(prompt)
    counts: Counter[int] = Counter()
    cache = None
    options: dict[str, Any] = {"use_cache": True}
    parameters = inspect.signature(model.forward).parameters
    cache_name = "cache" if "cache" in parameters else "past_key_values"  # newer versions of transformers rename it
    if "logits_to_keep" in parameters:
        options["logits_to_keep"] = 1
    while True:
        if cache is None:  # at first, and always for a model that keeps none
            output = _forward(model, ids, **options)
        else:
            output = _forward(model, ids[-1:], **options | {cache_name: cache})
        cache = next((each for each in output.values() if isinstance(each, Cache)), None)
        logits = output.logits[0, -1].cpu().double()
        chosen = _draw(_penalised(logits, sampling, ids, counts), sampling, generator)
        yield _token(logits, chosen, alternatives)
        ids.append(chosen)
        counts[chosen] += 1


def scored(model: Any, prompt: list[int], alternatives: int) -> list[Token]:
    """Each of the prompt's tokens but the first."""
    logits = _forward(model, prompt, use_cache=False).logits[0]
    return [_token(row.float(), chosen, alternatives) for row, chosen in zip(logits, prompt[1:], strict=False)]


@torch.no_grad()
def _forward(model: Any, ids: list[int], **options: Any) -> Any:
    return model(input_ids=torch.tensor([ids], device=model.device), **options)


def _token(logits: torch.Tensor, chosen: int, alternatives: int) -> Token:
    logprobs = logits.log_softmax(0).clamp_(min=_LOWEST_LOGPROB)
    values, ids = logprobs.topk(min(alternatives, len(logprobs)))
    return Token(chosen, float(logprobs[chosen]), list(zip(ids.tolist(), values.tolist(), strict=True)))


def _penalised(logits: torch.Tensor, sampling: Sampling, ids: list[int], counts: Counter[int]) -> torch.Tensor:
    """OpenAI's two penalties count the answer's tokens, and transformers' `repetition_penalty` the prompt's too."""
    logits = logits.clone()
    if sampling.repetition_penalty != 1:
        seen = logits[ids]
        logits[ids] = torch.where(seen > 0, seen / sampling.repetition_penalty, seen * sampling.repetition_penalty)
    if sampling.frequency_penalty or sampling.presence_penalty:
        times = logits.new_tensor(list(counts.values()))
        logits[list(counts)] -= times * sampling.frequency_penalty + sampling.presence_penalty
    if sampling.logit_bias:
        logits[list(sampling.logit_bias)] += logits.new_tensor(list(sampling.logit_bias.values()))
    return logits


def _draw(logits: torch.Tensor, sampling: Sampling, generator: torch.Generator) -> int:
    if sampling.temperature == 0:
        return int(logits.argmax())
    probabilities = ((logits - logits.max()) / sampling.temperature).softmax(0)
    if 0 < sampling.top_k < len(logits):
        probabilities[probabilities < probabilities.topk(sampling.top_k).values[-1]] = 0
        probabilities /= probabilities.sum()
    if sampling.top_p < 1:
        ranked, order = probabilities.sort(descending=True)
        is_beyond = ranked.cumsum(0)[:-1] >= sampling.top_p  # those before it are enough
        probabilities[order[1:][is_beyond]] = 0
    return int(torch.multinomial(probabilities, 1, generator=generator))
