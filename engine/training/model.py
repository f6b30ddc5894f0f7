"""The model as users see it: a few verbs that are the same in every parallel mode."""

import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from engine.config.values import PathLike
from engine.data.example import IGNORED, Example
from engine.data.packing import Group, MicroBatch, subdivided
from engine.errors import InputError
from engine.hardware.profile import dtype_name
from engine.layers.batch import TokenLoss
from engine.layers.experts.balance import BalancingLoss
from engine.model.micro_batch import Task
from engine.objectives.interface import BatchLoss, LossFunction
from engine.parallel.context import over_context_ranks
from engine.parallel.named_tensors import gather_named
from engine.planner.rank_plan import RankPlan, rows_for_memory_check
from engine.planner.search import Plan
from engine.reporting.model_card import write_model_card
from engine.runs import adapter
from engine.sampling.requests import Completion, OnToken, Options, Prompt
from engine.sampling.sampler import Sampler
from engine.training import user_batch
from engine.training.loaded_base import LoadedBase, Work
from engine.training.setup.model_setup import ModelSetup
from engine.training.token_losses import CrossEntropy, CustomLoss, LogprobCollector, checked_temperature
from engine.training.trainable import TrainableState


class Model:
    """One adapter on a base. Every rank makes the same calls. Only what docs/library.md lists is public."""

    def __init__(self, setup: ModelSetup, base: LoadedBase, refused_tokens: Sequence[int] = ()) -> None:
        """Makes the adapter, with its first values."""
        self.setup = setup
        self.ranks = setup.ranks
        self.device = setup.ranks.device
        self.dtype = setup.dtype
        self.definition = setup.definition
        self.tokenizer = setup.definition.tokenizer
        self.base = base
        self.mode = base.mode
        self.decoder = base.decoder
        self.kernels = base.decoder.context.kernels
        self.recovery = base.recovery
        self.fingerprint = base.fingerprint
        self.trainable = self.ranks.on_each(lambda: TrainableState(setup, base.mode, base.decoder))
        self.trainable.refresh_rows()
        self.adapters = self.trainable.adapters
        self.refused_tokens = refused_tokens  # the base has never learned them, and their rows do not train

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
        pending = PendingBatch(self, BatchLoss(batch, loss_fn, divisor, temperature))
        start_batches([pending])
        return pending.finish()

    def logprobs(self, batch: Sequence[Group], temperature: float = 1.0) -> list:
        """For each row, the log-probabilities of the tokens that are trained on, on the host. No dropout."""
        user_batch.checked_rows(batch, self.definition.spec, self.ranks)
        collector = LogprobCollector(checked_temperature(temperature))
        with torch.no_grad():
            self.base.run(self.work(batch, collector, collector.reset))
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
        return self._sampler().generate(prompts, options)

    def stream(self, prompt: Prompt, on_token: OnToken, **options: Any) -> Completion:
        """As `generate` for one answer. Rank 0 calls `on_token` with each token id but a stop token, as it comes."""
        return self._sampler().generate([prompt], Options(**options), on_token)[0][0]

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
                group = plan.placement.group
                if group > 1:
                    largest = subdivided(largest, plan.budget)
                # As many as a sweep's adapters would put into one fetch group.
                copies = min(self.plan.job.at_once, max(group // math.ceil(largest.tokens / plan.budget), 1))
                task = Task(self.adapters, CrossEntropy(self.device, 1.0), self.dropout_seed())
                self.mode.run_alone(self.decoder, self.base.queued([(task, largest)] * copies, trades=False))

        with torch.enable_grad(), torch.autocast(self.device.type, enabled=False):
            if self.mode.can_retry:
                self.recovery.run(attempt, self.plan.job.workload.longest[0], self.trainable.clear_gradient)
            else:
                self.recovery.run_together(attempt)
        self.trainable.clear_gradient()
        self.ranks.wait()

    def work(
        self,
        batch: Sequence[Group],
        loss: TokenLoss,
        start_over: Callable[[], None],
        dropout_seed: int | None = None,
        balancing: BalancingLoss | None = None,
    ) -> Work:
        """A pass of this adapter, for the base to run."""
        task = Task(self.adapters, over_context_ranks(loss, self.mode.context), dropout_seed, balancing)
        # Scoring has neither dropout nor the balancing loss.
        may_share = self.definition.shares_prefixes or isinstance(loss, LogprobCollector)
        return Work(task, user_batch.groups_to_pack(batch), may_share, start_over)

    def dropout_seed(self) -> int | None:
        """An int32 that depends only on the run's seed and the batch's number, or None if nothing is dropped."""
        if self.definition.lora.dropout == 0:
            return None
        return zlib.crc32(f"{self.setup.settings.seed} {self.trainable.batches_seen}".encode()) - 2**31

    def _sampler(self) -> Sampler:
        return Sampler(self.decoder, self.adapters, self.mode, self.plan)


class PendingBatch:
    """`Model.forward_backward` in three parts, of which adapters share the second: this, `start_batches`, `finish`."""

    def __init__(self, model: Model, batch_loss: BatchLoss) -> None:
        assert model.plan.job.trains, "the model was loaded without room for gradients"
        batch, loss_fn, divisor, temperature = batch_loss
        temperature = checked_temperature(temperature)
        rows = user_batch.checked_rows(batch, model.definition.spec, model.ranks)
        user_batch.refuse_unlearned_tokens(rows, model.refused_tokens, model.definition)
        if loss_fn is None:
            user_batch.refuse_pairs(batch)
        if divisor is None:
            divisor = max(sum(row.target_count for row in rows), 1)
        if not divisor > 0:
            raise InputError(f"divisor: got {divisor}. It should be above 0.")
        weight = model.trainable.loss_weight(divisor)
        self.model = model
        self._divisor = divisor
        self._loss = (
            CustomLoss(model.device, weight, loss_fn, temperature)
            if loss_fn
            else CrossEntropy(model.device, weight, temperature)
        )
        self._accumulating = ExitStack()
        reset_gradient = self._accumulating.enter_context(model.trainable.accumulating(divisor))
        with self.undone_by_errors(), torch.enable_grad():
            balancing = _count_routing(model, batch)
            self._balancing_loss = balancing.finish_counting(weight * divisor) if balancing else 0.0
            token_loss = self._loss

            def start_over() -> None:
                reset_gradient()
                token_loss.reset()

            self.work = model.work(batch, token_loss, start_over, model.dropout_seed(), balancing)

    @contextmanager
    def undone_by_errors(self) -> Iterator[None]:
        with self._accumulating:
            yield
            self._accumulating = self._accumulating.pop_all()

    def finish(self) -> Tensor:
        """Returns the loss. The gradient is complete after it."""
        ranks = self.model.ranks
        with self._accumulating:
            self.model.base.finish(self.work)
            if isinstance(self._loss, CustomLoss):
                ranks.on_each(self._loss.raise_failure)
        return (ranks.sum(self._loss.total) / self._divisor + self._balancing_loss).float()


def start_batches(batches: Sequence[PendingBatch]) -> None:
    """They are of different adapters on one base."""
    with ExitStack() as stack, torch.enable_grad():
        for batch in batches:
            stack.enter_context(batch.undone_by_errors())
        batches[0].model.base.start([batch.work for batch in batches])


def _count_routing(model: Model, batch: Sequence[Group]) -> BalancingLoss | None:
    """The first pass of the balancing loss, if the model has one. It has the dropout masks of the pass that follows."""
    coefficient = model.definition.balancing_coefficient
    if not coefficient:
        return None
    experts = max(stack.experts for layer in model.definition.spec.stacks for stack in layer.values())
    balancing = BalancingLoss(coefficient, experts, model.device)
    no_loss = CrossEntropy(model.device, 0.0)
    with torch.no_grad():
        model.base.run(model.work(batch, no_loss, balancing.reset, model.dropout_seed(), balancing))
    model.ranks.sum(balancing.sums)
    return balancing
