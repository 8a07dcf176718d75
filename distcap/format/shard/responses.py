"""A prompt with its response. Until the model has written one, a stand-in of the longest holds its place."""

import dataclasses
from collections.abc import Sequence
from itertools import count

import numpy as np

from distcap.format.row_selection import RowSelection
from distcap.format.shard.sample import Finish, Sample, gzip_ratio

_CHARACTERS_A_TOKEN = 5


class Responses:
    def __init__(self, rows: RowSelection, special_ids: Sequence[int]) -> None:
        self._rows, self._special_ids = rows, special_ids
        self._ordinary_id = next(index for index in count() if index not in special_ids)

    def stand_in(self, prompt: Sample, length: int) -> Sample:
        """So that budgets, cuts and estimates count the most that a sample can come to, without the model."""
        return self.answered(
            prompt, [self._ordinary_id] * length, " " * _CHARACTERS_A_TOKEN * length, "length"
        )

    def shortest(self, prompt: Sample) -> Sample:
        """The worst case for a selection: the model ends its turn at once."""
        return self.answered(prompt, self._special_ids[:1] or [self._ordinary_id], "", "eos")

    def answered(self, sample: Sample, response: Sequence[int], text: str, finish: Finish) -> Sample:
        """With this response in place of any that it has."""
        prompt, json = sample.prompt, sample.json.copy()
        tokens = np.concatenate([prompt, response], dtype=np.int32, casting="unsafe")
        json["response"] = {"start": len(prompt), "text": text, "finish": finish}
        if "gzip_ratio" in json:
            json["gzip_ratio"] = gzip_ratio(tokens)
        special = np.isin(tokens, self._special_ids)
        return self._rows.with_positions(
            dataclasses.replace(sample, input=tokens, special=special, json=json)
        )
