"""From raw text to a served chat model, offline, in about a minute: `python examples/chat_laptop.py [FOLDER]`.

A tiny model is pretrained on sentences. Fine-tuning gives it a chat format, and teaches it to answer a list of four
words with any of them. GSPO then rewards it for naming the animal, which nothing else has taught it.
"""

import itertools
import json
import random
import subprocess
import sys
from pathlib import Path
from typing import Any

from pretrain_engine import Endpoint, GSPOEngine, PretrainEngine, Sample

ANIMALS = "cat dog fox owl bee cow pig rat".split()
OTHERS = "hat cup box pen map key jar bed sun sea oak ice".split()
TEMPLATE = (
    "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)

type Row = dict[str, Any]


def questions() -> tuple[list[Row], list[Row]]:
    """Rows to train on, and held-out rows, which share no set of words with them."""
    choose = random.Random(0)
    sets = [(animal, *others) for animal in ANIMALS for others in itertools.combinations(OTHERS, 3)]
    rows = [
        {"messages": [{"role": "user", "content": f"See {' '.join(choose.sample(words, 4))}"}], "label": words[0]}
        for words in choose.sample(sets, len(sets))
    ]
    return rows[50:], rows[:50]


def pretrain(folder: Path) -> Path:
    choose = random.Random(0)
    lists = [choose.sample(ANIMALS + OTHERS, 4) for _ in range(4000)]
    text = folder / "text.txt"
    text.write_text("".join(f"See {' '.join(words)}.\nThe {choose.choice(words)}.\n" for words in lists))
    tokenizer = ["tokenizer", str(text), "--vocab-size", "310", "--output", str(folder / "words"), "--overwrite"]
    subprocess.run([sys.executable, "-m", "pretrain_engine", *tokenizer], check=True)
    PretrainEngine(
        num_layers=2,
        hidden_size=64,
        ffn_hidden_size=128,
        num_attention_heads=4,
        num_query_groups=4,
        seq_length=48,
        max_position_embeddings=48,
        tokenizer_model=folder / "words",
        data_path=text,
        micro_batch_size=32,
        global_batch_size=32,
        init_method_std=0.08,  # so narrow a model learns to copy a word much sooner than from 0.02
        train_iters=100,
        lr=3e-3,
        lr_decay_iters=None,
        log_interval=50,
        save=folder / "base",
    ).run()
    return folder / "base"


def fine_tune(folder: Path, base: Path, rows: list[Row]) -> Path:
    choose = random.Random(0)
    chats = folder / "chats.jsonl"
    with chats.open("w") as file:
        for row in rows * 4:
            word = choose.choice(row["messages"][0]["content"].split()[1:])
            answer = {"role": "assistant", "content": f"The {word}."}
            print(json.dumps({"messages": [*row["messages"], answer]}), file=file)
    PretrainEngine(
        pretrained_checkpoint=base,
        chat_template=TEMPLATE,
        add_tokens=["<|user|>", "<|assistant|>", "<|end|>"],
        data_path=chats,
        split="98,2",
        micro_batch_size=32,
        global_batch_size=32,
        train_iters=150,
        lr=3e-3,
        lr_decay_iters=None,
        log_interval=50,
        save=folder / "chat",
    ).run()
    return folder / "chat"


def names_the_animal(sample: Sample) -> float:
    return float(sample.response == f"The {sample.label}." and not sample.truncated)


def reinforce(folder: Path, chat: Path, rows: list[Row], held_out: list[Row]) -> Path:
    GSPOEngine(
        rows,
        names_the_animal,
        eval_prompts=held_out,
        pretrained_checkpoint=chat,
        num_rollout=40,
        rollout_batch_size=32,
        n_samples_per_prompt=8,
        rollout_max_response_len=6,
        rollout_micro_batch_size=256,
        micro_batch_size=128,
        global_batch_size=128,
        lr=1e-3,
        lr_decay_style="WSD",
        log_interval=1000,
        save=folder / "tuned",
    ).run()
    return folder / "tuned"


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    rows, held_out = questions()
    tuned = reinforce(folder, fine_tune(folder, pretrain(folder), rows), rows, held_out)
    with Endpoint.launch(tuned) as endpoint:
        for row in held_out[:5]:
            print(f"{row['messages'][0]['content']}: {endpoint.chat(row['messages'])}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "runs/chat"))
