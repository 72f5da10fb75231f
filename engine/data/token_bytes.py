"""How many bytes of text each token stands for, which bits per byte divides by."""

import json
import re
from typing import Any

_ONE_BYTE = re.compile(r"<0x[0-9A-Fa-f]{2}>")  # SentencePiece's fallback


def bytes_by_id(backend: Any, vocab_size: int) -> list[int] | None:
    """`backend` is transformers' tokenizer. Special tokens are no text, and have 0. None if it cannot be told."""
    inner = getattr(backend, "backend_tokenizer", None)
    if inner is None:
        return None
    decoder = inner.decoder
    is_byte_level = '"ByteLevel"' in json.dumps(json.loads(inner.to_str())["decoder"])
    added = backend.added_tokens_decoder
    sizes = [0] * vocab_size
    for token, number in backend.get_vocab().items():
        if number in added:
            sizes[number] = 0 if added[number].special else len(token.encode())
        elif is_byte_level:  # which spells each byte as one character
            sizes[number] = len(token)
        elif _ONE_BYTE.fullmatch(token):
            sizes[number] = 1
        else:  # after another token, since a decoder drops the space before the first
            text = decoder.decode(["a", token]) if decoder else f"a {token}"
            sizes[number] = len(text.encode()) - 1
    return sizes
