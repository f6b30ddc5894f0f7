"""A run's rows: those that it trains on, those that it holds out, and what they ask of the planner."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import numpy as np

from engine.config.schema import Config
from engine.data.packing import Group, rows_of, tokens_in
from engine.data.rows import read_examples
from engine.errors import InputError
from engine.model.blueprint import Blueprint
from engine.model.generic_spec import GenericSpec
from engine.planner.workload import Workload


@dataclass(frozen=True)
class Dataset:
    train: list[Group]
    held_out: list[Group]

    @classmethod
    def read(cls, config: Config, blueprint: Blueprint) -> "Dataset":
        if config.eval_data and config.val_size:
            raise InputError("eval_data and val_size are both set. Keep one of them.")
        groups = _read(config, config.data, blueprint)
        held_out = _read(config, config.eval_data, blueprint) if config.eval_data else []
        _check_pairs(config, [*groups, *held_out])
        if held_out:
            return cls(groups, held_out)
        count = int(config.val_size) if config.val_size >= 1 else _share_of(len(groups), config.val_size)
        if count >= len(groups):
            raise InputError(f"val_size: holding out {count} of {len(groups)} rows leaves none to train on. Lower it.")
        order = (
            np.random.default_rng(config.seed).permutation(len(groups)) if config.shuffle else np.arange(len(groups))
        )
        return cls(*([groups[index] for index in np.sort(part)] for part in np.split(order, [len(groups) - count])))

    @property
    def has_pairs(self) -> bool:
        return isinstance(self.train[0], tuple)

    def steps(self, config: Config) -> int:
        return config.max_steps or _share_of(math.ceil(len(self.train) / config.global_batch_size), config.epochs)

    def workload(self, config: Config, blueprint: Blueprint) -> Workload:
        size, padded = len(rows_of(self.train[0])), isinstance(blueprint.spec, GenericSpec)
        lengths = [
            size * max(map(len, rows_of(group))) if padded else tokens_in(group)
            for group in (*self.train, *self.held_out)
        ]
        return Workload.of(lengths, min(config.global_batch_size, len(self.train)), size)


def _share_of(count: int, fraction: float) -> int:
    """Rounded up, but not by floating-point error: 1.1 times 10 is 11."""
    return math.ceil(Fraction(str(fraction)) * count)


def _read(config: Config, path: str, blueprint: Blueprint) -> list[Group]:
    groups = read_examples(
        Path(path).expanduser(), blueprint.tokenizer, blueprint.max_length, chat_template=config.chat_template,
        train_on_inputs=config.train_on_inputs or config.objective == "pretrain",
    )  # fmt: skip
    if config.objective in ("sft", "pretrain"):
        groups = [rows_of(group)[0] for group in groups]  # of a pair, the chosen row
    for group in groups:
        for row in rows_of(group):
            row.check_vocabulary(blueprint.spec.vocab)
    return groups


def _check_pairs(config: Config, groups: Sequence[Group]) -> None:
    pair = next((group for group in groups if isinstance(group, tuple)), None)
    single = next((group for group in groups if not isinstance(group, tuple)), None)
    if single is not None and (pair or config.objective == "dpo"):
        why = f"{pair[0].place} is a preference pair" if pair else "objective is dpo"
        raise InputError(
            f"{single.place}: it has no chosen and rejected, but {why}. Give pairs only, or set objective: sft."
        )
    if pair and config.train_on_inputs:
        raise InputError("train_on_inputs: DPO compares only the answers. Leave it out, or set objective: sft.")
