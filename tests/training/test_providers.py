"""Any one provider can be replaced, in any of Megatron-LM's styles, and the training stays the same."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from megatron.core import mpu, tensor_parallel
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import (
    get_gpt_layer_local_spec,
    get_gpt_layer_with_transformer_engine_spec,
)
from megatron.core.transformer import TransformerConfig
from megatron.training import get_args, get_tokenizer, print_rank_0
from megatron.training.arguments import core_transformer_config_from_args
from megatron.training.utils import average_losses_across_data_parallel_group, get_blend_and_blend_per_split

from pretrain_engine.providers import get_batch, gpt_model_provider
from tests.runs import NO_TOKENIZER, metric, refusal, run


def gpt(config, pre_process, post_process):
    args = get_args()
    return GPTModel(
        config,
        get_gpt_layer_local_spec(normalization=args.normalization),
        vocab_size=args.padded_vocab_size,
        max_sequence_length=args.max_position_embeddings,
        pre_process=pre_process,
        post_process=post_process,
        position_embedding_type=args.position_embedding_type,
    )


def old_model_provider(pre_process=True, post_process=True):
    print_rank_0("building my model")
    return gpt(core_transformer_config_from_args(get_args()), pre_process, post_process)


def provider_with_its_own_config(pre_process, post_process):
    args = get_args()
    config = TransformerConfig(
        num_layers=2,
        hidden_size=32,
        ffn_hidden_size=64,
        num_attention_heads=4,
        num_query_groups=2,
        normalization="RMSNorm",
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=False,
        hidden_dropout=0,
        attention_dropout=0,
        use_cpu_initialization=True,
        pipeline_dtype=torch.float32,
        tensor_model_parallel_size=args.tensor_model_parallel_size,
        pipeline_model_parallel_size=args.pipeline_model_parallel_size,
    )
    return gpt(config, pre_process, post_process)


def mean_loss(mask, losses):
    loss = (losses.float() * mask).sum() / mask.sum()
    return loss, {"lm loss": average_losses_across_data_parallel_group([loss])[0]}


def old_forward_step(data_iterator, model):
    data = next(data_iterator) if mpu.get_tensor_model_parallel_rank() == 0 else None
    batch = tensor_parallel.broadcast_data(["tokens", "labels", "position_ids"], data, torch.int64)
    mask = torch.ones_like(batch["labels"], dtype=torch.float, device=torch.cuda.current_device()).cuda()
    return model(batch["tokens"], batch["position_ids"], None, labels=batch["labels"]), partial(mean_loss, mask)


def summed_loss(mask, losses):
    total = (losses.view(-1) * mask.view(-1)).sum()
    both = torch.stack([total.detach(), mask.sum()])
    torch.distributed.all_reduce(both, group=mpu.get_data_parallel_group())
    return total, mask.sum().int(), {"lm loss": (both[0], both[1]), "half": total.detach() / mask.sum() / 2}


def forward_step_on_get_batch(data_iterator, model):
    tokens, labels, mask, attention_mask, position_ids = get_batch(data_iterator).values()
    return model(tokens, position_ids, attention_mask, labels=labels), partial(summed_loss, mask)


def forward_step_on_logits(data_iterator, model):
    batch = get_batch(data_iterator)

    def loss(logits):
        return F.cross_entropy(logits[..., : get_args().vocab_size].transpose(1, 2), batch["labels"]), {}

    return model(batch["tokens"], batch["position_ids"], None), loss


@pytest.fixture(scope="module")
def built_in(tmp_path_factory, on_text, corpus):
    folder = tmp_path_factory.mktemp("built-in")
    run(folder, on_text, valid_data_path=corpus / "held", save=None)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("processes", "keywords"),
    [
        (1, {"model_provider": old_model_provider}),
        (2, {"model_provider": old_model_provider, "tp": 2}),
        (2, {"model_provider": old_model_provider, "pp": 2}),
        (2, {"model_provider": provider_with_its_own_config}),
        (2, {"model_provider": provider_with_its_own_config, "tp": 2}),
        (2, {"model_provider": provider_with_its_own_config, "pp": 2}),
        (2, {"forward_step": old_forward_step}),
        (2, {"forward_step": old_forward_step, "tp": 2}),
        (2, {"forward_step": forward_step_on_get_batch}),
        (2, {"forward_step": forward_step_on_get_batch, "cp": 2}),
        (1, {"forward_step": forward_step_on_logits}),
        (1, {"num_workers": 1}),
    ],
    ids=lambda value: (
        ",".join(getattr(v, "__name__", f"{k}={v}") for k, v in value.items()) if value not in (1, 2) else None
    ),
)
def test_replacing_one_provider_changes_nothing(worlds, built_in, on_text, corpus, processes, keywords):
    worlds(processes).run(run, ".", on_text | keywords, valid_data_path=corpus / "held", save=None)
    for key in ("loss", "grad_norm"):
        assert metric(".", key) == pytest.approx(metric(built_in, key), rel=1e-5)
    step = keywords.get("forward_step")
    if step not in (old_forward_step, forward_step_on_logits):  # these two ignore the last window's mask
        for key in ("loss", "accuracy", "tokens"):
            assert metric(".", key, "valid") == pytest.approx(metric(built_in, key, "valid"), rel=1e-5)
    if step is forward_step_on_get_batch:
        assert metric(".", "half") == pytest.approx([loss / 2 for loss in metric(".")], rel=1e-5)
    if step is forward_step_on_logits:
        assert metric(".", "accuracy", "valid") == [None]


def test_a_providers_prints_are_shown(capsys):
    run(".", NO_TOKENIZER, model_provider=old_model_provider, save=None)
    assert "building my model" in capsys.readouterr().out


IDS = torch.randint(100, (20, 17), generator=torch.Generator().manual_seed(0))


def returning(*datasets):
    return {"train_valid_test_datasets_provider": partial(_returns, datasets), "save": None}


def _returns(datasets, _counts):
    return datasets


def test_every_form_of_item_trains_the_same():
    forms = [
        IDS,
        IDS.tolist(),
        list(IDS.numpy().astype(np.uint16)),
        torch.utils.data.TensorDataset(IDS),
        [{"tokens": row[:-1].tolist(), "labels": row[1:]} for row in IDS],
    ]
    for number, form in enumerate(forms):
        run(str(number), NO_TOKENIZER | returning(form, form, None))
        for kind in ("train", "valid"):
            assert metric(str(number), kind=kind) == metric("0", kind=kind)


def test_cyclic_order_visits_each_item_once_an_epoch():
    asked = []

    class Noting(list):
        def __getitem__(self, index):
            asked.append(index)
            return super().__getitem__(index)

    run(".", NO_TOKENIZER | returning(Noting(IDS), None, None), train_iters=5)
    assert sorted(asked[:20]) == sorted(asked[20:]) == list(range(20))
    assert list(range(20)) != asked[:20] != asked[20:]


def test_external_iterators_are_taken_as_they_are():
    run("a", NO_TOKENIZER | returning(IDS, IDS, None), train_iters=2, dataloader_type="single", eval_iters=1)
    batches = IDS.split(2)
    run(
        "b",
        NO_TOKENIZER | returning(iter(batches), batches, None),
        train_iters=2,
        dataloader_type="external",
        eval_iters=1,
    )
    assert (metric("a"), metric("a", kind="valid")) == (metric("b"), metric("b", kind="valid"))


class Random(torch.utils.data.Dataset):
    def __init__(self):
        self.shift = np.random.randint(50)

    def __len__(self):
        return 100

    def __getitem__(self, index):
        return torch.randint(50, (17,)) + self.shift


def random_data(counts):
    return Random(), None, None


def test_a_dataset_that_draws_at_random_is_the_same_on_every_stage(worlds):
    keywords = NO_TOKENIZER | {"train_valid_test_datasets_provider": random_data, "save": None}
    run("a", keywords)
    worlds(2).run(run, "b", keywords, pp=2)
    assert metric("b") == pytest.approx(metric("a"), rel=1e-5)


def megatrons_datasets(counts):
    args = get_args()
    config = GPTDatasetConfig(
        random_seed=args.seed,
        sequence_length=args.seq_length,
        blend=get_blend_and_blend_per_split(args)[0],
        split=args.split,
        path_to_cache=args.data_cache_path,
        tokenizer=get_tokenizer(),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
    )
    return BlendedMegatronDatasetBuilder(
        GPTDataset, counts, lambda: mpu.get_tensor_model_parallel_rank() == 0, config
    ).build()


def test_megatrons_own_datasets_which_exist_on_one_tp_rank_only(worlds, on_text):
    keywords = on_text | {
        "train_valid_test_datasets_provider": megatrons_datasets,
        "split": "90,5,5",
        "save": None,
    }
    run("a", keywords, data_cache_path="cache")
    worlds(2).run(run, "b", keywords, data_cache_path="cache", tp=2)
    for kind in ("train", "valid", "test"):
        assert metric("b", kind=kind) == pytest.approx(metric("a", kind=kind), rel=1e-5) != []


def test_megatrons_own_datasets_neither_hang_nor_mislead(on_text, corpus, capsys):
    keywords = on_text | {"train_valid_test_datasets_provider": megatrons_datasets, "data_cache_path": "cache"}
    assert "none of its 23 documents" in refusal(".", keywords, data_path=corpus / "held", split="99,1")
    run(".", keywords, data_path=[1, corpus / "a", 1, corpus / "b"], split="9,1", save=None)
    assert "scores about one batch of valid" in capsys.readouterr().out


def test_a_providers_mock_data_is_not_validated_whole():
    run(".", NO_TOKENIZER | returning(IDS, IDS, IDS), mock_data=True)
    assert metric(".", kind="valid") == metric(".", kind="test") == []


def test_weights_in_the_mask_do_not_depend_on_the_micro_batch():
    items = [{"tokens": row[:-1], "labels": row[1:], "loss_mask": torch.full((16,), 0.01)} for row in IDS]
    run("plain", NO_TOKENIZER | returning(IDS, None, None), train_iters=1)
    for size in (1, 4):
        run(".", NO_TOKENIZER | returning(items, None, None), train_iters=1, micro_batch_size=size)
        for key in ("loss", "grad_norm"):
            assert metric(".", key) == pytest.approx([metric("plain", key)[0] / 100], rel=1e-5)


def with_tes_spec(pre_process, post_process, config):
    return GPTModel(config, get_gpt_layer_with_transformer_engine_spec(), 128, 16)


class Bigram(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(100, 100)

    def forward(self, tokens, position_ids, attention_mask, labels):
        return F.cross_entropy(self.table(tokens).transpose(1, 2), labels, reduction="none")


def test_a_plain_torch_module_trains_and_resumes():
    keywords = NO_TOKENIZER | {"model_provider": lambda pre_process, post_process: Bigram(), "lr": 0.3}
    run("whole", keywords)
    run("broken", keywords, exit_interval=2)
    run("broken", keywords)
    assert metric("broken") == metric("whole")
    assert "parameters  10,000" in open("whole/logs/train.log").read()  # noqa: SIM115


def test_a_model_with_its_own_loss_keeps_it():
    def provider(pre_process, post_process):
        model = gpt_model_provider(pre_process, post_process)
        model.compute_language_model_loss = lambda labels, logits: logits.sum(-1).T * 0 + 7
        return model

    assert run(".", NO_TOKENIZER, model_provider=provider, save=None).loss == 7


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        (returning(IDS), "Return (train, valid, test)"),
        (returning(None, None, None), "no training samples"),
        (returning(iter(IDS), None, None), "lacks __len__ or __getitem__"),
        (returning(IDS[:, :16], None, None), "not [2, 17]. A dataset item is seq_length + 1"),
        (returning([[1, 2], [1, 2, 3]], None, None), "cannot be stacked"),
        (returning([{"input_ids": IDS[0]}], None, None), "a dict with ['input_ids']"),
        (returning(IDS + 50, None, None), "the vocabulary has ids 0 to 99"),
        (
            returning(IDS, None, None) | {"dataloader_type": "single"},
            "20 samples are fewer than the run's 32",
        ),
        ({"model_provider": with_tes_spec}, "builds Transformer Engine's layers, and that is not installed"),
        ({"model_provider": lambda pre_process, post_process: None}, "returned NoneType"),
        ({"model_provider": provider_with_its_own_config, "bf16": True}, "own config has bf16=False"),
    ],
)
def test_a_providers_mistake_is_named(keywords, words):
    assert words in refusal(".", NO_TOKENIZER | keywords)
