"""Finds the parts of a model, and admits it by what it does."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import GenerationMixin, PreTrainedModel

from longfold._formats import Formats, Tiers
from longfold._options import dtype_name
from longfold.transformers import _linear, _proof
from longfold.transformers._active import cache_parameter
from longfold.transformers._batch import Batch
from longfold.transformers._cache import CompressedCache
from longfold.transformers._contents import Contents
from longfold.transformers._geometry import Geometry
from longfold.transformers._observation import Observation, UnservedError, observe
from longfold.transformers._recipe import Recipe


@dataclass(eq=False)
class Admission:
    """What the wrappers of one enabled model share. Its decoder holds it."""

    decoder: Any
    observation: Observation | None = None
    of: object = None  # The configuration, the type and the devices that were observed.
    constants: dict[str, str] | None = None  # Of its layers, as built. The model's digest covers any edits.

    @classmethod
    def of_decoder(cls, decoder: Any) -> "Admission":
        admission: Admission = vars(decoder).setdefault("_longfold", cls(decoder))
        return admission

    def admit(self) -> Observation:
        """Observes and proves the decoder, whose wrappers are in place, unless that has been done as it is now."""
        decoder, earlier = self.decoder, self.observation
        now = decoder.config.to_json_string(use_diff=False), {(x.device, x.dtype) for x in decoder.parameters()}
        if earlier is not None and now == self.of:
            return earlier
        try:
            with _in_evaluation(decoder):
                self._observe_and_prove()
        except BaseException:
            self.observation = earlier
            raise
        assert self.observation is not None
        self.of = now
        return self.observation

    def _observe_and_prove(self) -> None:
        decoder = self.decoder
        if decoder.config.is_encoder_decoder or getattr(decoder.config, "add_cross_attention", False):
            raise UnservedError("it has cross-attention")
        if cache_parameter(decoder) is None:
            raise UnservedError(f"{type(decoder).__name__} takes none of Transformers' caches")
        tokens = _ordinary_tokens(decoder)
        proof = _explained("its own attention", lambda: _proof.Proof(decoder, tokens))
        writes_states = not _linear.delta_layers(decoder)
        seen = _explained("Longfold's attention", lambda: observe(decoder, tokens[0], writes_states))
        devices = tuple(str(each) if each and each.type == "cuda" else "cpu" for each in seen.devices)
        _linear.install(decoder, devices)

        def prove(geometry: Geometry) -> None:
            self.observation = replace(seen, geometry=geometry)
            formats, ropes = (Formats("int4", "int4"),) * geometry.layers, (None,) * geometry.layers
            recipe = Recipe(geometry, formats, ropes, devices, dtype_name(decoder.dtype), Tiers(), seed=0)
            cache = CompressedCache(Batch(Contents(recipe, recipe.make_pages(), damage=None)), decoder)
            _explained("Longfold's cache", lambda: proof.check(cache))

        try:
            prove(seen.geometry)
        except UnservedError:
            if not seen.geometry.states:
                raise
            prove(replace(seen.geometry, resumes_by_token=True))


def served_model(model: Any) -> Any:
    """The model itself, unless it takes no cache and hands its calls to a language model within, as BLIP-2 does."""
    if not isinstance(model, PreTrainedModel) or cache_parameter(model):
        return model
    decoder = text_decoder(model)
    inner = (x for x in model.modules() if isinstance(x, GenerationMixin) and cache_parameter(x))
    return next((x for x in inner if text_decoder(x) is decoder), model)


def text_decoder(model: Any) -> Any:
    """The innermost model around the embeddings of the tokens. Of a multimodal model, the part that reads text."""
    try:
        table = model.get_input_embeddings()
    except NotImplementedError:
        return model
    path = next((name for name, module in model.named_modules() if module is table), "").split(".")
    around = [model.get_submodule(".".join(path[:depth])) for depth in range(len(path))]
    return next((x for x in reversed(around) if isinstance(x, PreTrainedModel) and cache_parameter(x)), model)


def _ordinary_tokens(decoder: Any) -> torch.Tensor:
    """Special tokens lie at either end of a vocabulary."""
    table = decoder.get_input_embeddings()
    size: int = getattr(table, "num_embeddings", None) or decoder.config.vocab_size
    device = next((x.device for x in table.parameters() if not x.is_meta), torch.device("cpu"))
    steps = torch.arange(_proof.ROWS * _proof.COLUMNS, device=device).view(_proof.ROWS, -1)
    return size // 8 + steps * 7919 % max(size // 2, 1)


def _explained(means: str, call: Callable[[], Any]) -> Any:
    try:
        return call()
    except (UnservedError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise UnservedError(f"a few tokens fail under {means} ({cause})") from error


@contextmanager
def _in_evaluation(decoder: torch.nn.Module) -> Iterator[None]:
    """Nothing is compiled, and the caller's random numbers stay as they are."""
    training = [module for module in decoder.modules() if module.training]
    device = next(decoder.parameters()).device.type
    try:
        for module in training:
            module.training = False
        with (
            torch.no_grad(),
            torch.random.fork_rng(devices=[]),
            torch.autocast("cuda" if device == "cuda" else "cpu", enabled=False),
            torch.compiler.set_stance("force_eager"),
        ):
            yield
    finally:
        for module in training:
            module.training = True
