"""The built-in dataset provider."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from megatron.training import get_args, get_tokenizer

from pretrain_engine.config.data_paths import weighted_prefixes
from pretrain_engine.config.errors import ConfigError, Problem
from pretrain_engine.data import text_cache
from pretrain_engine.data.documents import DocumentRules
from pretrain_engine.data.samples import HeldOutSamples, TrainingSamples
from pretrain_engine.data.sources import open_source, open_sources
from pretrain_engine.data.streams import MockStream
from pretrain_engine.data.token_ranges import Share
from pretrain_engine.data.tokenizer import Tokenizer, load_tokenizer


def gpt_dataset_provider(
    train_val_test_num_samples: Sequence[int], vp_stage: int | None = None
) -> tuple[Any, Any, Any]:
    """(train, valid, test), from the data that the keywords name, or from mock data.

    A held-out part is None, a dataset, or a dict of datasets where the keywords name them.
    """
    args = get_args()
    if args.mock_data:
        split = "98,1,1" if args.eval_iters > 0 else None
        sources = open_sources([("", None)], split, {}, {}, args.seq_length, lambda _: MockStream(get_tokenizer()))
    elif blend := args.data_path or args.train_data_path:
        valid = dict(zip(args.validation_set_names, args.valid_data_path or [], strict=True))
        test = dict(zip(args.test_set_names, args.test_data_path or [], strict=True))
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
    source, given, trims = args.tokenizer_source, args.tokenizer_given, args.trims_text
    if given is None:
        return text_cache.prepared(text, load(source), folder, trims=trims)

    # At a resume `source` is the checkpoint's copy. That may be converted or extended, so it is the last resort.
    label = f"{given} {args.tokenizer_fingerprint}"
    if source != given and (prefix := text_cache.remembered(text, label, folder, trims=trims)):
        return prefix
    try:
        tokenizer = load(given)
    except ConfigError:
        tokenizer = load(source)
    prefix = text_cache.prepared(text, tokenizer, folder, trims=trims)
    text_cache.remember(text, label, folder, prefix, trims=trims)
    return prefix
