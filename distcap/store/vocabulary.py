"""The digest by which a plan knows its tokenizer's vocabulary."""

import json
from collections.abc import Mapping

import xxhash


def vocabulary_digest(vocabulary: Mapping[str, int]) -> str:
    entries = sorted((index, token) for token, index in vocabulary.items())
    return xxhash.xxh3_128_hexdigest(json.dumps(entries).encode())
