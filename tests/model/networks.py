"""Modules that the tests name in `model.loader`."""

import itertools

import torch
from torch import nn

from examples.dna import MotifNetwork

_calls = itertools.count()


def motifs():
    return MotifNetwork(filters=13)


def passthrough():
    return nn.Sequential(nn.Identity(), nn.ReLU(inplace=True))


def shared_activation():
    activation = nn.Tanh()
    return nn.Sequential(activation, nn.Identity(), activation)


def never_the_same():
    network = nn.Sequential(nn.Linear(5, 5))
    nn.init.constant_(network[0].bias, next(_calls))
    return network


class _Applies(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def noisy():
    return nn.Sequential(_Applies(lambda x: x + torch.randn_like(x)))


def mixes_the_batch():
    return nn.Sequential(_Applies(lambda x: x + x.mean(0)))


def with_attention():
    """torch's attention reads its output projection's weights without calling it."""
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, activation=nn.Tanh())
    return nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(4), layer, nn.Linear(8, 3))


def over_tokens():
    return nn.Sequential(nn.Embedding(97, 6), _Applies(lambda x: x.flip(1).cumsum(1).transpose(1, 2)))


def square_maps():
    """Every axis is 6 long, so that shapes tell nothing."""
    maps = [nn.Identity(), nn.Conv1d(6, 6, 1), nn.BatchNorm1d(6), nn.ReLU(), nn.MaxPool1d(1)]
    return nn.Sequential(*maps, _Applies(lambda x: x.transpose(1, 2)), nn.Tanh(), nn.Linear(6, 6))
