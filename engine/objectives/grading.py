"""From the model's answers to their rewards, for GRPO and for `eval`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from transformers import TrainerState

from engine.chat.encoder import ChatEncoder
from engine.data.prompts import Question
from engine.errors import InputError
from engine.model.definition import ModelDefinition
from engine.objectives.advantages import mean, spread
from engine.objectives.rewards import Answer, Call, load_rewards
from engine.sampling.prompts import generation_config
from engine.sampling.requests import Completion


class Grades(NamedTuple):
    """A value for each answer, which is NaN where a function has abstained."""

    by_reward: dict[str, NDArray[np.float64]]  # by the name that the user gave
    total: NDArray[np.float64]  # the weighted sum; NaN only if all functions have abstained
    logged: dict[str, float]  # the means of what the functions have passed to `log_metric`

    def metrics(self) -> dict[str, float]:
        metrics = {"reward": mean(self.total), "reward_std": spread(self.total)}
        for name, values in zip(short_names(list(self.by_reward)), self.by_reward.values(), strict=True):
            metrics[f"rewards/{name}/mean"] = mean(values)
            metrics[f"rewards/{name}/std"] = spread(values)
        return metrics | {f"logged/{name}": value for name, value in self.logged.items()}


def short_names(rewards: Sequence[str]) -> list[str]:
    """Without their files, whose paths do not belong in metrics. Functions of one name are numbered."""
    names = [name.rpartition(":")[2] for name in rewards]
    return [f"{name}_{at + 1}" if names.count(name) > 1 else name for at, name in enumerate(names)]


class Grader:
    def __init__(self, rewards: Sequence[str], weights: Sequence[float], definition: ModelDefinition) -> None:
        """It runs the files that `rewards` names."""
        if len(set(rewards)) < len(rewards):
            raise InputError("reward: a function is named twice. Name it once, and set reward_weights.")
        if weights and len(weights) != len(rewards):
            raise InputError(f"reward_weights: got {len(weights)} for {len(rewards)} rewards. Give one for each.")
        self._rewards = load_rewards(rewards)
        self._weights = np.array(weights or [1.0] * len(rewards))
        self._tokenizer = definition.tokenizer
        self._chat = ChatEncoder(definition.tokenizer)
        self._stop_ids = generation_config(definition, definition.tokenizer)["eos_token_id"] or []

    def answers(self, questions: Sequence[Question], completions: Sequence[Sequence[Completion]]) -> list[Answer]:
        """Each question's answers, one after another."""
        answers = []
        for question, own in zip(questions, completions, strict=True):
            prompt = self._decode(question.ids) if question.prompt is None else question.prompt
            expected = None
            if ids := question.expected_ids:
                expected = self._chat.final_text(self._decode(ids[:-1] if ids[-1] in self._stop_ids else ids))
            for completion in own:
                ids = completion.token_ids
                # As TRL gives it.
                text = self._decode(ids[:-1] if completion.stopped else ids, skip_special_tokens=True)
                final_text = self._chat.final_text(completion.text)
                answers.append(Answer(question.place, prompt, text, ids, final_text, expected, question.cells))
        return answers

    def grade(self, answers: Sequence[Answer], state: TrainerState) -> Grades:
        """Raises RewardError if a function fails."""
        call = Call(state)
        values = np.array([reward.score(answers, call) for reward in self._rewards], dtype=np.float64)
        values = values.reshape(len(self._rewards), len(answers))
        total = np.nansum(values * self._weights[:, None], axis=0)
        total[np.isnan(values).all(axis=0)] = np.nan
        by_reward = {reward.name: own for reward, own in zip(self._rewards, values, strict=True)}
        return Grades(by_reward, total, {name: mean(np.array(each)) for name, each in call.logged.items()})

    def _decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False)
