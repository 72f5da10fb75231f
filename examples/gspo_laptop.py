"""From nothing to a chat model in about a minute on a laptop: `python examples/gspo_laptop.py [FOLDER]`.

A tiny model is pretrained to answer a list of four words with any of them. GSPO then rewards it for naming the animal,
which nothing else has taught it. There are eight animals, so the best constant answer scores an eighth.
"""

import itertools
import random
import sys
from pathlib import Path
from typing import Any

from pretrain_engine import Endpoint, GSPOEngine, PretrainEngine, Sample

ANIMALS = "cat dog fox owl bee cow pig rat".split()
OTHERS = "red blue cold warm one two six ten run sit hop eat sun sea oak ice".split()
TEMPLATE = "{% for m in messages %}{{ m.content }} {{ '?' if m.role == 'user' else '<end>' }} {% endfor %}"


def questions() -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Rows to train on, and held-out rows, which share no set of words with them."""
    choose = random.Random(0)
    sets = [(animal, *others) for animal in ANIMALS for others in itertools.combinations(OTHERS, 3)]
    rows = [
        {"messages": [{"role": "user", "content": " ".join(choose.sample(words, 4))}], "label": words[0]}
        for words in choose.sample(sets, len(sets))
    ]
    return rows[100:], rows[:100]


def names_the_animal(sample: Sample) -> float:
    return float(sample.response.strip() == sample.label)


def pretrain(folder: Path, rows: list[dict[str, Any]]) -> Path:
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    ids = {word: number for number, word in enumerate(["<end>", "<unknown>", "?", *ANIMALS, *OTHERS])}
    by_words = Tokenizer(models.WordLevel(ids, "<unknown>"))
    by_words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=by_words, eos_token="<end>", chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder / "tokenizer")

    choose = random.Random(0)
    samples = []
    for words in (row["messages"][0]["content"].split() for row in rows * 2):
        text = [ids[word] for word in (*words, "?", choose.choice(words), "<end>")]
        samples.append({"tokens": text[:-1], "labels": text[1:], "loss_mask": [0, 0, 0, 0, 1, 1]})
    PretrainEngine(
        lambda _: (samples, None, None),
        num_layers=2,
        hidden_size=64,
        ffn_hidden_size=128,
        num_attention_heads=4,
        num_query_groups=4,
        seq_length=6,
        max_position_embeddings=64,
        micro_batch_size=128,
        global_batch_size=128,
        train_iters=100,
        lr=3e-3,
        lr_decay_iters=None,
        log_interval=25,
        tokenizer_model=folder / "tokenizer",
        save=folder / "base",
    ).run()
    return folder / "base"


def reinforce(folder: Path, base: Path, rows: list[dict[str, Any]]) -> Path:
    GSPOEngine(
        rows,
        names_the_animal,
        pretrained_checkpoint=base,
        seq_length=16,
        num_rollout=50,
        rollout_batch_size=32,
        n_samples_per_prompt=8,
        rollout_max_response_len=3,
        rollout_micro_batch_size=256,
        micro_batch_size=128,
        global_batch_size=128,
        lr=2e-3,
        lr_decay_style="WSD",
        log_interval=1000,
        save=folder / "tuned",
    ).run()
    return folder / "tuned"


def main(folder: Path) -> None:
    rows, held_out = questions()
    tuned = reinforce(folder, pretrain(folder, rows), rows)
    with Endpoint.launch(tuned) as endpoint:
        answers = [endpoint.chat(row["messages"], max_tokens=3, temperature=1.0).strip() for row in held_out]
    print(f"{held_out[0]['messages'][0]['content']}? {answers[0]}")
    right = sum(answer == row["label"] for answer, row in zip(answers, held_out, strict=True))
    print(f"Right on {right} of {len(held_out)} held-out questions.")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/animals"))
