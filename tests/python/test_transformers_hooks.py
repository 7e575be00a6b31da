"""`generate` reads its prompt again when a hook or a patch that made the cached tokens has changed."""

import functools
import pickle
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from unittest import mock

import pytest
import torch
from architecture_sweep import small_model
from identity_support import ON_EACH_DEVICE, TOKENS, Steering, filled_cache
from plug_in_support import assert_same_generation, assert_same_logits, exact_cache, feed, generate
from tiny_models import ARCHITECTURES, HYBRIDS, tiny_model

from longfold.transformers._admission import text_decoder
from longfold.transformers._hooks import hooks_digest
from longfold.transformers._survey import Survey

SETTINGS = {"strength": 2.0}


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def scale(strength: Any, module: Any, inputs: Any, output: torch.Tensor) -> torch.Tensor:
    scaled: torch.Tensor = output * strength
    return scaled


class Shifted(torch.nn.Module):
    def __init__(self, inner: torch.nn.Module) -> None:
        super().__init__()
        self.inner, self.shift = inner, torch.zeros(64)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        shifted: torch.Tensor = self.inner(x) + self.shift
        return shifted


class TestHooks:
    @staticmethod
    def assert_cold_result(model: Any, cache: Any, reused: int) -> None:
        tokens = TOKENS.to(model.device)
        assert_same_generation(*(generate(model, tokens, each, max_new_tokens=3) for each in (cache, None)))
        assert cache.reused_tokens == reused

    @ON_EACH_DEVICE
    @pytest.mark.parametrize("kind", ["hook", "pre-hook", "global hook", "patch", "class patch", "another's forward"])
    def test_generate_reads_its_prompt_again_when_one_comes_or_goes(self, device: str, kind: str) -> None:
        model = tiny_model().to(device)
        cache, mlp, hooks = exact_cache(model, device), model.model.layers[0].mlp, torch.nn.modules.module
        additions: dict[str, Callable[[], AbstractContextManager[Any]]] = {
            "hook": lambda: mlp.register_forward_hook(functools.partial(scale, 2)),
            "pre-hook": lambda: mlp.register_forward_pre_hook(lambda _, inputs: -inputs[0]),
            "global hook": lambda: hooks.register_module_forward_hook(lambda x, _, out: -out if x is mlp else None),
            "patch": lambda: mock.patch.object(mlp, "forward", torch.tanh),
            "class patch": lambda: mock.patch.object(type(mlp), "forward", lambda _, x: -x),
            "another's forward": lambda: mock.patch.object(type(mlp), "forward", torch.nn.Identity.forward),
        }
        model(TOKENS[:, :30].to(device), past_key_values=cache)
        for reused in (0, 39):
            with additions[kind]():
                self.assert_cold_result(model, cache, reused)
        for reused in (0, 39):
            self.assert_cold_result(model, cache, reused)

    @pytest.mark.parametrize("place", ["variable", "list", "tensor", "global", "object", "class", "layer", "module"])
    def test_a_value_that_a_hook_refers_to(self, place: str, monkeypatch: Any) -> None:
        model, strength, box, vector, steering = tiny_model(), 2.0, [2.0], torch.ones(64), Steering()
        cache, mlp, extra = exact_cache(model), model.model.layers[0].mlp, torch.nn.Sequential(torch.nn.Linear(64, 64))
        mlp.strength = 2

        def assign() -> None:
            nonlocal strength
            strength = -1.0

        hook, change = {
            "variable": (lambda _, __, x: x * strength, assign),
            "list": (lambda _, __, x: x * box[0], lambda: box.insert(0, -1.0)),
            "tensor": (functools.partial(scale, vector), lambda: vector.data[5].add_(9)),
            "global": (lambda _, __, x: x * SETTINGS["strength"], lambda: monkeypatch.setitem(SETTINGS, "strength", 0)),
            "object": (steering.__call__, lambda: setattr(steering, "strength", -1.0)),
            "class": (steering, lambda: monkeypatch.setattr(Steering, "strength", -1.0)),
            "layer": (lambda own, _, x: x * own.strength, lambda: setattr(mlp, "strength", -1)),
            "module": (lambda _, __, x: extra(x), lambda: extra[0].bias.add_(1)),
        }[place]
        mlp.register_forward_hook(hook)
        for reused in (0, 39):
            self.assert_cold_result(model, cache, reused)
        change()
        for reused in (0, 39):
            self.assert_cold_result(model, cache, reused)

    def test_a_tensor_in_a_module_of_the_users_own(self) -> None:
        model = tiny_model()
        model.model.layers[0].mlp = wrapper = Shifted(model.model.layers[0].mlp)
        cache = exact_cache(model)
        for _ in range(2):
            for reused in (0, 39):
                self.assert_cold_result(model, cache, reused)
            wrapper.shift = torch.arange(64.0)

    def test_a_list_that_one_fills_and_another_reads(self) -> None:
        model, seen = tiny_model(), [torch.ones(64)]
        cache, mlp = exact_cache(model), model.model.layers[0].mlp
        mlp.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]) if inputs[0].shape[1] > 99 else None)
        mlp.register_forward_hook(lambda _, __, x: x * seen[-1])
        for reused in (0, 39):
            self.assert_cold_result(model, cache, reused)
        seen.append(-seen[0])
        self.assert_cold_result(model, cache, 0)

    def test_one_that_watches_keeps_the_cache_and_one_that_cannot_be_read_does_not(self) -> None:
        model, lock, seen = tiny_model(), threading.Lock(), list[torch.Tensor]()
        cache = exact_cache(model)
        model.model.norm.register_forward_hook(lambda _, __, x: seen.append(x))
        for reused in (0, 39, 39):
            self.assert_cold_result(model, cache, reused)
        model.model.norm.register_forward_hook(lambda _, __, x: -x if lock.locked() else x)
        for reused in (0, 0):
            self.assert_cold_result(model, cache, reused)

    @pytest.mark.parametrize("width", [1, 5])
    def test_a_forward_pass_applies_one_to_its_own_tokens_and_generate_does_not_keep_those(self, width: int) -> None:
        model = tiny_model()
        cache, own = filled_cache(model), model(TOKENS[:, :30]).cache
        with model.model.layers[0].mlp.register_forward_hook(Steering()):
            assert_same_logits(*(feed(model, each, TOKENS[:, 30:35], width) for each in (cache, own)))
        self.assert_cold_result(model, cache, 0)

    def test_files_and_pickles_know_theirs(self, tmp_path: Path) -> None:
        model, other = tiny_model(), tiny_model()
        with model.model.layers[0].mlp.register_forward_hook(Steering()):
            cache = filled_cache(model)
        cache.save(tmp_path / "file")
        for reused in (0, 30):
            (loaded := exact_cache(other)).load(tmp_path / "file")
            for each in (loaded, pickle.loads(pickle.dumps(cache))):
                self.assert_cold_result(other, each, reused)
            other.model.layers[0].mlp.register_forward_hook(Steering())

    def test_tokens_from_under_dropout_are_read_again(self) -> None:
        model = tiny_model("gpt2", attn_pdrop=0.0)
        cache = filled_cache(model.train())
        self.assert_cold_result(model.eval(), cache, 0)

    def test_one_that_changes_a_latents_projection(self) -> None:
        model = small_model("deepseek_v2")
        cache, projection = exact_cache(model), model.model.layers[0].self_attn.kv_b_proj
        for strength in (2, -1):
            with projection.register_forward_hook(functools.partial(scale, strength)):
                self.assert_cold_result(model, cache, 0)

    @pytest.mark.parametrize("architecture", [*ARCHITECTURES, *HYBRIDS])
    def test_those_of_transformers_and_longfold_do_not_count(self, architecture: str) -> None:
        exact_cache(model := tiny_model(architecture))
        model(TOKENS[:, :2], output_hidden_states=True)
        assert hooks_digest(model) == ""
        decoder = text_decoder(model)
        assert decoder._longfold.constants == Survey(decoder).read_constants()
