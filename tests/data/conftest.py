from types import SimpleNamespace

import pytest
import tokenizers

from pretrain_engine.data.chat.template import TRAINING_DAY
from pretrain_engine.data.tokenizer import load_tokenizer


@pytest.fixture(scope="session")
def tokenizer(corpus):
    return load_tokenizer(str(corpus / "tokenizer"))


@pytest.fixture(scope="session")
def ids_of(corpus):
    """The documents that texts must become, by the `tokenizers` library alone."""
    reference = tokenizers.Tokenizer.from_file(str(corpus / "tokenizer/tokenizer.json"))
    return lambda texts: [[*reference.encode(text).ids, reference.token_to_id("<|endoftext|>")] for text in texts]


@pytest.fixture
def training_day(monkeypatch):
    """transformers' templates print the day that ours do."""
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", SimpleNamespace(now=lambda: TRAINING_DAY))
