"""What the tests of changed weights and of changed hooks share."""

from typing import Any

import pytest
import torch
from cuda_support import NEEDS_CUDA
from plug_in_support import exact_cache
from tiny_models import random_tokens

TOKENS = random_tokens(1, 40)
ON_EACH_DEVICE = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_CUDA)])


def filled_cache(model):
    cache = exact_cache(model)
    model(TOKENS[:, :30], past_key_values=cache)
    return cache


class Steering:
    strength = 2.0

    def __call__(self, module: Any, inputs: Any, output: torch.Tensor) -> torch.Tensor:
        return self.steered(output)

    def steered(self, output: torch.Tensor) -> torch.Tensor:
        return output * self.strength
