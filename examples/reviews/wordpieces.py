"""A Hugging Face tokenizer as an own function. It needs tokenizers 1.0 or later."""

from functools import cache

from tokenizers import Tokenizer

import shardmill


@cache
def tokenizer(name):
    """The tokenizer of a model on the Hugging Face Hub, or of a tokenizer.json on disk."""
    load = Tokenizer.from_file if name.endswith(".json") else Tokenizer.from_pretrained
    return load(name).compile()


@shardmill.function(returns="int64[?]")
def wordpieces(text, name):
    encodings = tokenizer(name).encode_batch(text.cast("string").to_pylist())
    return [encoding.ids for encoding in encodings]
