"""The model as users see it: a few verbs that are the same in every parallel mode."""

import functools
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from engine.config.values import PathLike
from engine.data.example import IGNORED, Example
from engine.data.packing import Group, MicroBatch, subdivided, tokens_in
from engine.errors import InputError
from engine.hardware.profile import dtype_name
from engine.layers.batch import DeviceBatch
from engine.layers.experts.balance import BalancingLoss
from engine.layers.head import TokenLoss
from engine.model.decoder import Decoder
from engine.model.micro_batch import to_device
from engine.objectives.interface import LossFunction
from engine.parallel.context import over_context_ranks
from engine.parallel.modes.mode import Mode, ToDevice
from engine.parallel.named_tensors import gather_named
from engine.planner.rank_plan import RankPlan, rows_for_memory_check
from engine.planner.search import Plan
from engine.reporting.model_card import write_model_card
from engine.runs import adapter
from engine.sampling.requests import Completion, OnToken, Options, Prompt
from engine.sampling.sampler import Sampler
from engine.training import user_batch
from engine.training.micro_batches import split_batch
from engine.training.recovery import Recovery
from engine.training.setup.model_setup import ModelSetup
from engine.training.token_losses import CrossEntropy, CustomLoss, LogprobCollector, checked_temperature
from engine.training.trainable import TrainableState


class Model:
    """Made by `engine.load`. Every rank makes the same calls. Only what docs/library.md lists is public."""

    def __init__(
        self,
        setup: ModelSetup,
        mode: Mode,
        decoder: Decoder,
        trainable: TrainableState,
        recovery: Recovery,
        fingerprint: str,
        refused_tokens: Sequence[int],
    ) -> None:
        self.setup = setup
        self.ranks = setup.ranks
        self.device = setup.ranks.device
        self.dtype = setup.dtype
        self.kernels = decoder.context.kernels
        self.definition = setup.definition
        self.tokenizer = setup.definition.tokenizer
        self.mode = mode
        self.decoder = decoder
        self.adapters = decoder.adapters
        self.trainable = trainable
        self.recovery = recovery
        self.fingerprint = fingerprint  # of the base's weights
        self._refused_tokens = refused_tokens  # the base has never learned them, and their rows do not train

    @property
    def plan(self) -> Plan:
        """The plan that all ranks share. The memory check may have replaced the first one."""
        return self.recovery.plan

    def forward_backward(
        self,
        batch: Sequence[Group],
        loss_fn: LossFunction | None = None,
        divisor: float | None = None,
        temperature: float = 1.0,
    ) -> Tensor:
        """Add the batch's gradient to the adapters' and return its loss, a scalar that is the same on every rank.

        The loss is the sum of `loss_fn(logprobs, row)` over the batch, divided by `divisor`. By default these are
        cross-entropy and the number of tokens that are trained on. A tuple of rows is given to `loss_fn` together.
        The logits are divided by `temperature`, after any soft cap.
        Where config.json asks for the routers' balancing loss, that of this batch is added after the division.
        If the call raises, the gradient is as it was.
        """
        assert self.plan.job.trains, "the model was loaded without room for gradients"
        temperature = checked_temperature(temperature)
        rows = user_batch.checked_rows(batch, self.definition.spec, self.ranks)
        user_batch.refuse_unlearned_tokens(rows, self._refused_tokens, self.definition)
        if loss_fn is None:
            user_batch.refuse_pairs(batch)
        if divisor is None:
            divisor = max(sum(row.target_count for row in rows), 1)
        if not divisor > 0:
            raise InputError(f"divisor: got {divisor}. It should be above 0.")
        weight = self.trainable.loss_weight(divisor)
        token_loss = (
            CustomLoss(self.device, weight, loss_fn, temperature)
            if loss_fn
            else CrossEntropy(self.device, weight, temperature)
        )
        with self.trainable.accumulating(divisor) as reset_gradient, torch.enable_grad():

            def start_over() -> None:
                reset_gradient()
                token_loss.reset()

            balancing = self._count_routing(batch)
            balancing_loss = balancing.finish_counting(weight * divisor) if balancing else 0.0
            self._run_batch(batch, token_loss, self._to_device(balancing), start_over)
            if isinstance(token_loss, CustomLoss):
                self.ranks.on_each(token_loss.raise_failure)
        return (self.ranks.sum(token_loss.total) / divisor + balancing_loss).float()

    def logprobs(self, batch: Sequence[Group], temperature: float = 1.0) -> list:
        """For each row, the log-probabilities of the tokens that are trained on, on the host. No dropout."""
        user_batch.checked_rows(batch, self.definition.spec, self.ranks)
        collector = LogprobCollector(checked_temperature(temperature))
        with torch.no_grad():
            self._run_batch(batch, collector, self._to_device(), collector.reset)
        by_row_number: dict[int, Tensor] = {}
        for rank_rows in self.ranks.gather(collector.by_row_number):
            by_row_number |= rank_rows
        return user_batch.grouped_like(batch, by_row_number)

    def generate(
        self,
        prompts: Iterable[Prompt],
        *,
        max_new_tokens: int = 256,
        temperature: float = 0.0,
        top_p: float = 1.0,
        n: int = 1,
        seed: int = 0,
    ) -> list[list[Completion]]:
        """For each prompt, `n` answers from the adapters as they are now. Every rank gets them all.

        A prompt is a list of messages, a text, or token ids. A temperature of 0 takes the likeliest tokens.
        """
        options = Options(max_new_tokens, temperature, top_p, n, seed)
        return Sampler(self.decoder, self.mode, self.plan).generate(prompts, options)

    def stream(self, prompt: Prompt, on_token: OnToken, **options: Any) -> Completion:
        """As `generate` for one answer. Rank 0 calls `on_token` with each token id but a stop token, as it comes."""
        return Sampler(self.decoder, self.mode, self.plan).generate([prompt], Options(**options), on_token)[0][0]

    def adapter_parameters(self) -> dict[str, nn.Parameter]:
        """The live fp32 As and Bs of the layers that this rank runs, whole, by their names in PEFT's files."""
        key_in_files = self.definition.key_form.key_in_files
        return {key_in_files(key): parameter for key, parameter in self.adapters.parameters.items()}

    def save_adapter(self, folder: PathLike) -> None:
        """Rank 0 writes a PEFT adapter with the tokenizer. No frozen weight is touched."""
        tensors = gather_named(self.ranks, self.trainable.local_slices())
        path = Path(folder).expanduser()

        def write() -> None:
            adapter.save(path, lambda staging: self.write_adapter_files(staging, tensors))
            write_model_card(path, self.definition, {})

        self.ranks.on_first(write)

    def write_adapter_files(self, folder: Path, tensors: dict[str, Tensor], **metadata: str) -> None:
        """Write trained `tensors` that are already gathered. It needs no other rank, so any thread may call it."""
        definition = self.definition
        self.tokenizer.save_pretrained(folder)
        recorded = {"quantize": definition.quantize, "dtype": dtype_name(self.dtype), "weights": self.fingerprint}
        definition.write_adapter(folder, tensors, recorded | metadata)

    def adapters_disabled(self) -> AbstractContextManager[None]:
        """Inside, the adapters add nothing to the base's output."""
        return self.trainable.adapters_zeroed()

    def check_memory(self) -> None:
        """Before the first step, run the largest micro-batches that the plan allows, and throw their gradient away."""

        def attempt(plan: RankPlan) -> None:
            for lengths, shared in rows_for_memory_check(self.plan.job, plan):
                rows = tuple(
                    Example(np.zeros(length, dtype=np.int32), np.where(np.arange(length) < count, IGNORED, 0))
                    for length, count in zip_longest(lengths, shared, fillvalue=0)
                )
                largest = MicroBatch(rows, rows, tuple(range(len(rows))), shared=tuple(shared))
                if plan.placement.group > 1:
                    largest = subdivided(largest, plan.budget)
                without_trades = functools.partial(self._to_device(), context=replace(self.mode.context, group=None))
                self.mode.run_alone(self.decoder, largest, without_trades, CrossEntropy(self.device, 1.0))

        with torch.enable_grad(), torch.autocast(self.device.type, enabled=False):
            if self.mode.can_retry:
                self.recovery.run(attempt, self.plan.job.workload.longest[0], self.trainable.clear_gradient)
            else:
                self.recovery.run_together(attempt)
        self.trainable.clear_gradient()
        self.ranks.wait()

    def _count_routing(self, batch: Sequence[Group]) -> BalancingLoss | None:
        """The first pass of the balancing loss, if the model has one."""
        coefficient = self.definition.balancing_coefficient
        if not coefficient:
            return None
        experts = max(stack.experts for layer in self.definition.spec.stacks for stack in layer.values())
        balancing = BalancingLoss(coefficient, experts, self.device)
        # It is made while gradients are enabled, so that it has the dropout masks of the pass that follows.
        with_dropout = self._to_device(balancing)
        with torch.no_grad():
            self._run_batch(batch, CrossEntropy(self.device, 0.0), with_dropout, balancing.reset)
        self.ranks.sum(balancing.sums)
        return balancing

    def _run_batch(
        self, batch: Sequence[Group], token_loss: TokenLoss, move: ToDevice, start_over: Callable[[], None]
    ) -> None:
        """`start_over` undoes an attempt that has run out of memory."""
        groups = user_batch.groups_to_pack(batch)
        # Scoring has neither dropout nor the balancing loss.
        may_share = self.definition.shares_prefixes or isinstance(token_loss, LogprobCollector)

        def attempt(plan: RankPlan) -> None:
            micro_batches = split_batch(groups, self.mode, self.plan, plan, may_share)
            self.mode.run(self.decoder, micro_batches, move, over_context_ranks(token_loss, self.mode.context))

        with torch.autocast(self.device.type, enabled=False):
            self.recovery.run(attempt, max(map(tokens_in, groups), default=1), start_over)

    def _to_device(self, balancing: BalancingLoss | None = None) -> functools.partial[DeviceBatch]:
        """For each of this batch's micro-batches."""
        return functools.partial(
            to_device,
            decoder=self.decoder,
            choose_policies=self.recovery.policies_for,
            dropout_seed=self._dropout_seed(),
            balancing=balancing,
            context=self.mode.context,
        )

    def _dropout_seed(self) -> int | None:
        """An int32 that depends only on the run's seed and the batch's number, or None if nothing is dropped."""
        if not torch.is_grad_enabled() or self.definition.lora.dropout == 0:
            return None
        return zlib.crc32(f"{self.setup.settings.seed} {self.trainable.batches_seen}".encode()) - 2**31
