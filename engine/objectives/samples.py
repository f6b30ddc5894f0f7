"""A batch of GRPO's sampled answers. A checkpoint holds it if some of its `num_iterations` steps are still to come."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from engine.data.example import IGNORED, Example
from engine.weights.files import save_tensors

SAMPLES_FILE = "samples.safetensors"


class Sample(Example):
    """A prompt with one answer, which is what is trained on."""

    __slots__ = ("advantage", "is_masked", "old_logprobs", "reference_logprobs")

    def __init__(
        self, prompt_ids: Sequence[int], answer_ids: Sequence[int], place: str, advantage: float, is_masked: bool
    ) -> None:
        ids = np.concatenate([prompt_ids, answer_ids])
        labels = ids.copy()
        labels[: len(prompt_ids)] = IGNORED
        super().__init__(ids, labels, place)
        self.advantage = advantage
        self.is_masked = is_masked  # by mask_truncated_completions
        # The answer's, on the host, if the loss needs them: by the model that sampled it, and by the starting one.
        self.old_logprobs: Tensor | None = None
        self.reference_logprobs: Tensor | None = None


class Samples(NamedTuple):
    rows: list[Sample]  # a prompt's answers are next to each other, so that they share it
    metrics: dict[str, float]
    origin: str  # which batch of the run it is, and the settings that it was made with

    def save(self, checkpoint: Path) -> None:
        tensors = {}
        for number, row in enumerate(self.rows):
            tensors[f"{number}.ids"] = torch.from_numpy(row.input_ids)
            if row.old_logprobs is not None:
                tensors[f"{number}.old"] = row.old_logprobs
            if row.reference_logprobs is not None:
                tensors[f"{number}.reference"] = row.reference_logprobs
        rows = [(row.target_count, row.advantage, row.is_masked) for row in self.rows]
        description = json.dumps({"rows": rows, "metrics": self.metrics, "origin": self.origin})
        tensors["description"] = torch.frombuffer(bytearray(description.encode()), dtype=torch.uint8)
        save_tensors(tensors, checkpoint / SAMPLES_FILE)

    @classmethod
    def read(cls, checkpoint: Path) -> "Samples | None":
        path = checkpoint / SAMPLES_FILE
        if not path.exists():
            return None
        tensors = load_file(path)
        description = json.loads(tensors["description"].numpy().tobytes())
        rows = []
        for number, (length, advantage, is_masked) in enumerate(description["rows"]):
            ids = tensors[f"{number}.ids"].tolist()
            row = Sample(ids[:-length], ids[-length:], f"{path}, sample {number + 1}", advantage, is_masked)
            row.old_logprobs = tensors.get(f"{number}.old")
            row.reference_logprobs = tensors.get(f"{number}.reference")
            rows.append(row)
        return cls(rows, description["metrics"], description["origin"])
