"""One call of `model.generate`: checking it, sharing the prompts among the replicas, and gathering their answers.

Ranks that share rows in training each hold, or gather, all the weights. So here each takes prompts of its own.
"""

import math
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from engine.adapters.buffer import Adapters
from engine.errors import NonFiniteLogits, TrainingError, memory_shortage
from engine.layers.rotary import longest_with_short_angles
from engine.model.decoder import Decoder
from engine.parallel.modes.mode import Mode
from engine.planner.memory import decodes_in_graph, weights_stay
from engine.planner.sampling import Sizes
from engine.planner.search import Plan
from engine.sampling.generic import GenericScheduler
from engine.sampling.graph_memory import GraphMemory
from engine.sampling.passes import Passes
from engine.sampling.prompts import PromptEncoder, generation_config, place_of
from engine.sampling.requests import Answer, Completion, OnToken, Options, Prompt, Recorder, Request
from engine.sampling.scheduler import Scheduler
from engine.sampling.sizing import checked_sizes, room_now


class Sampler:
    """Every rank makes the same calls."""

    def __init__(self, decoder: Decoder, adapters: Adapters, mode: Mode, plan: Plan) -> None:
        self._decoder = decoder
        self._adapters = adapters
        self._definition = decoder.definition
        self._mode = mode
        self._ranks = mode.ranks
        self._plan = plan

    def generate(
        self, prompts: Iterable[Prompt], options: Options, on_token: OnToken | None = None
    ) -> list[list[Completion]]:
        encoded, options, stop_ids = self._checked(prompts, options)
        requests = self._own_requests(encoded, options)
        passes = Passes(self._decoder, self._adapters, self._mode, options)
        recorder = Recorder(stop_ids, on_token if self._ranks.rank == 0 else None)
        self._mode.flush()  # the cache takes the memory of other adapters' activations too
        self._decoder.drop_held_weights()
        with torch.no_grad(), torch.autocast(self._decoder.device.type, enabled=False):
            if limit := longest_with_short_angles(self._definition.config.get_text_config()):
                self._run(passes, _up_to(requests, limit), recorder)
                self._run(passes, _beyond(requests, limit), recorder)
            else:
                self._run(passes, requests, recorder)

        # A pipeline's stages all have the same answers.
        own = [answer for request in requests for answer in request.answers] if self._decoder.is_last else []
        answers = {(answer.prompt, answer.number): answer for each in self._ranks.gather(own) for answer in each}
        return [
            [self._completion(answers[prompt, number], stop_ids) for number in range(options.n)]
            for prompt in range(len(encoded))
        ]

    def _checked(
        self, prompts: Iterable[Prompt], options: Options
    ) -> tuple[list[NDArray[np.int32]], Options, set[int]]:
        """Returns the prompts' ids, the options and the stop tokens."""
        definition = self._definition
        options = self._ranks.on_each(options.checked)
        encoded = self._ranks.on_each(lambda: PromptEncoder(definition).encode_all(prompts))
        config = self._ranks.on_each(lambda: generation_config(definition, definition.tokenizer))
        stop_ids = set(config["eos_token_id"] or ())
        facts: dict[str, Any] = {"the prompts": [zlib.crc32(ids.tobytes()) for ids in encoded], "stop tokens": stop_ids}
        self._ranks.require_same(lambda: facts | options._asdict(), "Make the same call of generate on every rank.")
        return encoded, options, stop_ids

    def _own_requests(self, encoded: Sequence[NDArray[np.int32]], options: Options) -> list[Request]:
        """The replicas take turns, from the longest prompt down."""
        replicas = self._mode.replicas
        positions = self._definition.spec.positions or math.inf
        longest_first = sorted(range(len(encoded)), key=lambda prompt: -len(encoded[prompt]))
        return [
            Request(
                encoded[prompt],
                [Answer.seeded(options.seed, prompt, number) for number in range(options.n)],
                int(min(options.max_new_tokens, positions - len(encoded[prompt]))),
            )
            for prompt in longest_first[replicas.index :: replicas.size]
        ]

    def _run(self, passes: Passes, requests: Sequence[Request], recorder: Recorder) -> None:
        ranks = self._ranks
        layout = self._mode.layout
        requests = sorted(requests, key=lambda request: (-request.demand.longest, -len(request.ids)))
        stages = len(layout.stages)
        replica = slice(ranks.rank // stages * stages, (ranks.rank // stages + 1) * stages)
        rooms = ranks.gather(room_now(self._plan.ranks[ranks.rank], ranks.device))[replica]
        job = self._plan.job
        sizes = ranks.on_each(
            lambda: checked_sizes(job, self._plan.ranks[replica], rooms, requests) if requests else None
        )

        def run_passes() -> None:
            scheduler = self._scheduler(passes, requests, sizes, recorder) if sizes else None
            while self._mode.needs_another_pass(scheduler is not None and scheduler.has_work):
                if scheduler and scheduler.has_work:
                    scheduler.advance()
                else:
                    passes.run_filler()
                self._decoder.sampling_passes += 1

        try:
            if stages == layout.shards == 1:
                ranks.on_each(run_passes)  # the passes have no collective, so all ranks can raise what one does
            else:
                run_passes()
        except RuntimeError as error:
            if cause := memory_shortage(error):
                raise TrainingError(
                    f"Sampling ran out of memory ({cause}). Check that nothing else uses the GPU, then lower "
                    "max_new_tokens, or set a lower gpu_memory for a smaller cache."
                ) from error
            raise

    def _scheduler(
        self, passes: Passes, requests: Sequence[Request], sizes: Sizes, recorder: Recorder
    ) -> Scheduler | GenericScheduler:
        if self._definition.spec.why_generic:
            return GenericScheduler(passes, requests, sizes, recorder)
        job = self._plan.job
        plan = self._plan.ranks[self._ranks.rank]
        graph_memory = None
        if passes.device.type == "cuda" and decodes_in_graph(job, plan.placement):
            graph_memory = GraphMemory(job, plan, sizes.cache.rows, passes.device)
        return Scheduler(passes, requests, sizes, recorder, weights_stay(plan.placement), graph_memory)

    def _completion(self, answer: Answer, stop_ids: set[int]) -> Completion:
        ids = answer.token_ids
        if not math.isfinite(answer.logprobs[-1]):
            cause = "They may have overflowed fp16. Set dtype: fp32."
            if self._decoder.dtype != torch.float16:
                cause = "Check the adapter and the base for weights that are NaN or huge."
            raise NonFiniteLogits(
                f"{place_of(answer.prompt)}: the logits of new token {len(ids)} are not finite. {cause}"
            )
        stopped = ids[-1] in stop_ids
        text = self._definition.tokenizer.decode(ids[:-1] if stopped else ids, clean_up_tokenization_spaces=False)
        return Completion(text, ids, torch.tensor(answer.logprobs, dtype=torch.float32, device="cpu"), stopped)


def _up_to(requests: Sequence[Request], limit: int) -> list[Request]:
    """What can be sampled while no row has more than `limit` tokens in the cache."""
    return [
        request._replace(new_tokens=min(request.new_tokens, limit + 1 - len(request.ids)))
        for request in requests
        if len(request.ids) <= limit
    ]


def _beyond(requests: Sequence[Request], limit: int) -> list[Request]:
    """The rest, once `_up_to` has run. An answer that has outgrown the limit needs a prefill of its own."""
    rest = [request for request in requests if len(request.ids) > limit]
    for request in requests:
        for answer in request.answers:
            left = request.new_tokens - len(answer.token_ids)
            if answer.token_ids and left and not answer.has_ended:
                rest.append(Request(np.append(request.ids, answer.token_ids).astype(np.int32), [answer], left))
    return rest
