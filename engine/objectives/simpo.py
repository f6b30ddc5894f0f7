"""Simple preference optimization, which needs no reference.

An answer's reward is beta * its mean log-probability a token. The reward margin is the chosen answer's reward less the
rejected one's, and the loss is the mean of -log sigmoid(margin - gamma).
"""

from torch import Tensor
from torch.nn.functional import logsigmoid

from engine.data.packing import Group
from engine.objectives.pairs import PairObjective
from engine.objectives.preference import Terms


class Simpo(PairObjective):
    name = "simpo"
    title = "SimPO"
    keys = ("simpo_beta", "simpo_gamma")
    learning_rate = 1e-5

    def terms(self, logprobs: tuple[Tensor, Tensor], pair: Group) -> Terms:
        chosen, rejected = logprobs
        margin = self.settings.simpo_beta * (chosen.double().mean() - rejected.double().mean())
        return Terms(-logsigmoid(margin - self.settings.simpo_gamma), margin)
