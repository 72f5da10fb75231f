"""The built-in dataset provider."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from megatron.training import get_args, get_tokenizer

from pretrain_engine.config.data_paths import named_prefixes, weighted_prefixes
from pretrain_engine.config.errors import ConfigError, Problem
from pretrain_engine.data import text_cache
from pretrain_engine.data.documents import DocumentRules
from pretrain_engine.data.samples import HeldOutSamples, TrainingSamples
from pretrain_engine.data.sources import open_source, open_sources
from pretrain_engine.data.streams import MockStream
from pretrain_engine.data.token_ranges import Share
from pretrain_engine.data.tokenizer import Tokenizer, load_tokenizer
from pretrain_engine.runtime.provider_context import provider_context


def gpt_dataset_provider(
    train_val_test_num_samples: Sequence[int], vp_stage: int | None = None
) -> tuple[Any, Any, Any]:
    """(train, valid, test), from the data that the keywords name, or from mock data.

    A held-out part is None, a dataset, or a dict of datasets where the keywords name them.
    """
    args = get_args()
    blend = args.data_path or args.train_data_path
    if args.mock_data:
        split = "98,1,1" if args.eval_iters > 0 else None
        sources = open_sources([("", None)], split, {}, {}, args.seq_length, lambda _: MockStream(get_tokenizer()))
    elif blend:
        settings = provider_context().settings
        valid = dict(zip(named_prefixes("valid", settings.valid_data_path), args.valid_data_path or [], strict=True))
        test = dict(zip(named_prefixes("test", settings.test_data_path), args.test_data_path or [], strict=True))
        load = cache(partial(load_tokenizer, trust_remote_code=args.trust_remote_code))
        open_one = partial(open_source, prepared=partial(_prepared, load=load))
        sources = open_sources(weighted_prefixes(blend), args.split, valid, test, args.seq_length, open_one)
    else:
        raise ConfigError(Problem("gpt_dataset_provider has no data.", "Pass data_path, or mock_data=True."))
    rules = DocumentRules.from_args(args, get_tokenizer())

    def held_out(kind: str, sets: dict[str, list[Share]]) -> Any:
        datasets = {name: HeldOutSamples(ranges, args.seq_length, rules) for name, ranges in sets.items()}
        return datasets[kind] if list(datasets) == [kind] else datasets or None

    train = TrainingSamples(sources.train, args.seq_length, args.seed, train_val_test_num_samples[0], rules)
    return train, held_out("valid", sources.valid), held_out("test", sources.test)


def _prepared(text: str, load: Callable[[str], Tokenizer]) -> str:
    args = get_args()
    if args.tokenizer_type != "HuggingFaceTokenizer":
        raise ConfigError(
            Problem(
                f"{text} is text, which tokenizer_type={args.tokenizer_type!r} cannot prepare.",
                "Remove tokenizer_type, and give the tokenizer's file or folder as tokenizer_model.",
                keywords=["tokenizer_type"],
            )
        )
    folder = text_cache.cache_folder(args.data_cache_path)
    context = provider_context()
    source = str(context.tokenizer_name)
    given = str(context.settings.tokenizer_model)
    trims = context.trims_text
    if Path(given).expanduser().exists():
        return text_cache.prepared(text, load(source), folder, trims=trims)

    # `given` is a hub id, and at a resume `source` is the checkpoint's copy. That may be converted or extended, so it
    # is the last resort.
    label = f"{given} {context.tokenizer_fingerprint}"
    prefix = None
    if source != given:
        prefix = text_cache.remembered(text, label, folder, trims=trims)
    if prefix:
        return prefix
    try:
        tokenizer = load(given)
    except ConfigError:
        tokenizer = load(source)
    prefix = text_cache.prepared(text, tokenizer, folder, trims=trims)
    text_cache.remember(text, label, folder, prefix, trims=trims)
    return prefix
