"""Questions on long documents, for glm-4.7-docqa.yaml. `python examples/docqa.py data/docqa.jsonl` writes the prompts.

The data is DocQA-RL-1.6K (Wan et al. 2025, QwenLong-L1). Its prompts ask for an answer that ends in "the answer is X"
or "the correct answer is (X)", and its labels are such sentences.
"""

import json
import re
import sys
from collections.abc import Iterable, Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

from pretrain_engine import Sample

_ASKED_FORM = re.compile(r"(?:therefore,? the|the correct) answer is:?")
_ANY_FORM = re.compile(r"answer is:?")
_CHOICE = re.compile(r"\(([a-j])\)|([a-j])(?:[).:]|$)")
_NUMBER = re.compile(r"\$?\s*(-?\d[\d,]*(?:\.\d+)?|-?\.\d+)\s*%?")


def stated_answers(text: str) -> list[str]:
    """What follows each "answer is" on its line. Where some are in the form that the prompts ask for, only those."""
    text = text.lower()
    places = list(_ASKED_FORM.finditer(text)) or list(_ANY_FORM.finditer(text))
    return [text[place.end() :].strip().partition("\n")[0] for place in places]


def value_of(answer: str) -> str | Decimal:
    """A choice's letter, a number, or the first sentence's words without articles."""
    answer = answer.lower().strip(" *\"'")
    choice = _CHOICE.match(answer)
    if choice:
        return choice[1] or choice[2]
    sentence = re.split(r"\.\s", answer)[0].strip(" .*()\"'")
    number = _NUMBER.fullmatch(sentence)
    if number:
        return Decimal(number[1].replace(",", ""))
    words = re.findall(r"\w+", sentence)
    return " ".join([word for word in words if word not in ("a", "an", "the")] or words)


def exact_answer(sample: Sample) -> float:
    """The last answer of the label's kind counts, so that "the answer is in table 3" takes nothing back."""
    label = str(sample.label)
    gold = value_of((stated_answers(label) or [label])[-1])
    answers = list(map(value_of, stated_answers(sample.response.rpartition("</think>")[2])))
    of_its_kind = [answer for answer in answers if _kind(answer) == _kind(gold)]
    return float(not sample.truncated and of_its_kind[-1:] == [gold])


def _kind(value: str | Decimal) -> str:
    if isinstance(value, Decimal):
        return "number"
    return "choice" if len(value) == 1 else "words"


def write_prompts(rows: Iterable[Mapping[str, Any]], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8") as file:
        for row in rows:
            print(json.dumps({"messages": row["prompt"], "label": row["reward_model"]["ground_truth"]}), file=file)


if __name__ == "__main__":
    import datasets

    write_prompts(datasets.load_dataset("Tongyi-Zhiwen/DocQA-RL-1.6K", split="train"), Path(sys.argv[1]))
