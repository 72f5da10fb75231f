"""Questions on long documents, for glm-4.7-docqa.yaml. `python examples/docqa.py data/docqa.jsonl` writes the prompts.

The data is DocQA-RL-1.6K (Wan et al. 2025, QwenLong-L1). Its prompts ask for an answer that ends in "the answer is X"
or "the correct answer is (X)", and its labels are such sentences.
"""

import json
import re
import sys
from collections.abc import Iterable, Mapping
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Any

from pretrain_engine import Sample


def final_answer(text: str) -> str | Decimal:
    """What follows the last "answer is", without case, articles or marks. A number counts by its value."""
    answer = re.split(r"answer is:?", text.lower())[-1].strip().partition("\n")[0].strip(" .*()\"'")
    try:
        number = Decimal(re.sub(r"[$,%\s]", "", answer))
        return number if number.is_finite() else answer
    except InvalidOperation:
        words = re.findall(r"\w+", answer)
        return " ".join([word for word in words if word not in ("a", "an", "the")] or words)


def exact_answer(sample: Sample) -> float:
    said = sample.response.rpartition("</think>")[2]
    has_answered = "answer is" in said.lower() and not sample.truncated
    return float(has_answered and final_answer(said) == final_answer(sample.label))


def write_prompts(rows: Iterable[Mapping[str, Any]], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8") as file:
        for row in rows:
            print(json.dumps({"messages": row["prompt"], "label": row["reward_model"]["ground_truth"]}), file=file)


if __name__ == "__main__":
    import datasets

    write_prompts(datasets.load_dataset("Tongyi-Zhiwen/DocQA-RL-1.6K", split="train"), Path(sys.argv[1]))
