"""The stand-in for the `forward` of a model's head, of its multimodal part and of its decoder.

The outermost of them that a call with Longfold's cache reaches makes that call one pass of the batch. Calls with any
other cache, or none, go through untouched, but for the packed samples of a hybrid model.
"""

import functools
import math
from typing import Any

import torch
from torch.utils import _pytree as pytree

from longfold.transformers import _compiled, _inputs, _linear, _packing, _pictures
from longfold.transformers._active import active, cache_parameter, call_with, install_views, uninstall_views
from longfold.transformers._admission import Admission
from longfold.transformers._batch import Batch
from longfold.transformers._cache import CompressedCache, cache_among
from longfold.transformers._columns import NewColumns, require_fit
from longfold.transformers._compiled import Call
from longfold.transformers._identity import Look, row_adapters
from longfold.transformers._marks import UNKNOWN, embedding_marks
from longfold.transformers._observation import mask_settings
from longfold.transformers._rope import changes_at, switches_at
from longfold.transformers._wrappers import ForwardWrapper, uncompiled


class RoutedForward(ForwardWrapper):
    def __init__(self, module: Any, admission: Admission) -> None:
        super().__init__(module)
        self.admission, self.decoder = admission, admission.decoder
        self.is_head = module is not self.decoder and module.get_output_embeddings() is not None
        self.vision = None if module is self.decoder else _pictures.vision_of(module, self.decoder)
        self.other_inputs = _inputs.other_names(module, self.vision)
        self.separates_samples = module is self.decoder and _linear.is_hybrid(module)
        self.rope_changes_at, self.rope_switches_at = changes_at(self.decoder), switches_at(self.decoder)
        self.handle = _compiled.register(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.handle = _compiled.register(self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        arguments = self.by_name(args, kwargs)
        cache = cache_among(arguments)
        if cache is None:
            packed = _packing.with_samples_apart(self.decoder, arguments) if self.separates_samples else None
            return self.__wrapped__(*args, **kwargs) if packed is None else self.__wrapped__(**packed)
        if active() is cache._batch:
            return self._within_pass(cache, arguments)
        if torch.compiler.is_compiling():
            call = self._checked(cache, arguments)
            return _compiled.run_pass(self, call, lambda: self._within_pass(cache, self._start_layers(call)))
        return cache._in_turn(lambda: self._run_pass(cache, arguments))

    def _run_pass(self, cache: CompressedCache, arguments: dict[str, Any]) -> Any:
        batch = cache._batch
        try:
            arguments = self._begin_and_start_layers(cache, arguments)
            result = call_with(batch, lambda: self._within_pass(cache, arguments))
            _finish(batch)
        except BaseException:
            batch.settle()
            raise
        return result

    @uncompiled
    def _begin_and_start_layers(self, cache: CompressedCache, arguments: dict[str, Any]) -> dict[str, Any]:
        call = self._checked(cache, arguments)
        self.begin(call)
        arguments = self._start_layers(call)
        cache._batch.is_irregular = cache._batch.goes_row_by_row or cache._reads_padding()
        return arguments

    def _checked(self, cache: CompressedCache, arguments: dict[str, Any]) -> Call:
        """Refuses what cannot be served, and settles the positions. torch.compile can follow this."""
        observation, contents = self.admission.observation, cache._batch.contents
        assert observation is not None
        _inputs.refuse_what_cannot_be_served(self.decoder, self.parameter_names, cache, arguments)
        inputs, mask = _inputs.main_input(arguments), arguments.get("attention_mask")
        rows, width = inputs.shape[:2]
        require_fit(contents, rows, width, mask)
        is_known = not _inputs.has_others(self.other_inputs, arguments)
        if arguments.get("position_ids") is None and "position_ids" in self.parameter_names:
            by_token = observation.geometry.resumes_by_token
            if not observation.counts_from_zero:
                is_known = False
            elif self.vision is not None or mask is not None or any(contents.position_offsets) or by_token:
                is_token = inputs.new_ones(rows, width, dtype=torch.bool) if mask is None else mask[:, -width:] != 0
                spatial = self.vision and self.vision.positions_in_forward(arguments, contents.next_positions(rows))
                arguments["position_ids"] = contents.default_positions(is_token) if spatial is None else spatial
        generation = cache._generation
        ends_prompt = generation is not None and generation.columns == contents.length + width
        ends_prompt = ends_prompt and cache._batch.draft_tokens is None
        return Call(cache, arguments, contents.length, rows, width, is_known, ends_prompt)

    def begin(self, call: Call) -> None:
        """All that the host does before the layers run."""
        cache, arguments, batch, observation = call.cache, call.arguments, call.cache._batch, self.admission.observation
        assert observation is not None
        if (geometry := batch.recipe.geometry) != observation.geometry:
            raise ValueError(f"the cache was made for a model with other layers: {_difference(geometry, observation)}")
        look = Look.for_pass(batch.length, call.width)
        maker = cache._require_maker(self.decoder, look)
        changed = look is not Look.GLANCE and mask_settings(self.decoder).items() ^ observation.mask_settings.items()
        if changed:
            raise ValueError(f"the model's {min(changed)[0]} has changed since enable; call enable again")
        columns = self._token_ids(call), arguments.get("attention_mask"), arguments.get("position_ids")
        new = NewColumns(batch.contents, *columns)
        cache._require_room(batch.length + call.width)
        if call.ends_prompt and new.is_token is not None and 0 in new.counts:
            raise ValueError(
                "a row of the prompt ends with more padding than the last pass has columns; pad on the left"
            )
        reach = new.reach() if self.rope_changes_at < math.inf else 0
        has_long_rope = reach > self.rope_changes_at
        is_rope_stale = not has_long_rope if batch.contents.has_long_rope else reach > self.rope_switches_at
        if batch.length and is_rope_stale:
            self._read_again(cache, reach if has_long_rope else None)
        hooks = batch.contents.hooks.continued(self.decoder, look is not Look.GLANCE and not cache._generation)
        cache._begin_pass(self.decoder)
        if cache._budget and not batch.length:
            row = new.counts.index(max(new.counts))
            prompt = _inputs.main_input(arguments)[row]
            name = "inputs_embeds" if prompt.is_floating_point() else "input_ids"
            prompt = prompt[new.columns_of(row)] if new.counts[row] else prompt
            cache._plan(call.rows, prompt, lambda trial, x: self._decode(trial, **{name: x})[0])
        scored = _inputs.scored_columns(arguments, call.width) if self.is_head else 1
        origin = {"maker": maker, "adapters": row_adapters(self.decoder, call.rows), "has_long_rope": has_long_rope}
        if self.vision and arguments.get("input_ids") is not None and min(new.ids, default=0) < UNKNOWN:
            own, earlier = self.vision.maker(Look.GLANCE), batch.contents  # The marks have just had a closer look.
            origin["picture_maker"] = "" if earlier.has_marks and earlier.picture_maker not in (None, own) else own
        batch.begin(new, scored, call.ends_prompt, hooks=hooks, **origin)

    def _start_layers(self, call: Call) -> dict[str, Any]:
        """Returns the arguments for the model, whose masks are to cover the new columns alone."""
        batch, arguments = call.cache._batch, dict(call.arguments)
        may_see_ahead = not call.is_known or self.vision is not None
        batch.start_layers(call.width, call.ends_prompt, may_see_ahead)
        has_no_padding = not torch.compiler.is_compiling() and batch.new.is_token is None
        for name in ("attention_mask", *_inputs.TOKEN_TYPES):
            if arguments.get(name) is not None:
                arguments[name] = (
                    None if name == "attention_mask" and has_no_padding else arguments[name][:, -call.width :]
                )
        return arguments | {"use_cache": True}

    def _within_pass(self, cache: CompressedCache, arguments: dict[str, Any]) -> Any:
        if self.module is not self.decoder:
            return self.__wrapped__(**arguments)
        batch = cache._batch
        if batch.is_irregular:
            return self._run_irregular(cache, arguments)
        if torch.compiler.is_compiling() or not batch.is_plain_step:
            return self._run_layers(batch, **arguments)
        return cache._forward(functools.partial(self._run_layers, batch), arguments)

    def _run_layers(self, batch: Batch, /, **arguments: Any) -> Any:
        batch.attended, geometry = 0, batch.recipe.geometry
        output = self.__wrapped__(**arguments)
        if batch.attended != (expected := geometry.attention_calls):
            raise ValueError(
                f"{batch.attended} of the model's layers attended through Longfold, and not {expected}; "
                "after a change to its layers or its configuration, call enable again"
            )
        return output

    @uncompiled
    def _run_irregular(self, cache: CompressedCache, arguments: dict[str, Any]) -> Any:
        batch, new = cache._batch, cache._batch.new
        run_layers = functools.partial(self._run_layers, batch)
        arguments.pop("logits_to_keep", None)  # A decoder that takes it leaves out the other columns.
        if batch.goes_row_by_row:
            outputs = batch.row_by_row(lambda *tokens: run_layers(**_inputs.of_row(arguments, new, *tokens)))
            output = _inputs.joined_outputs(outputs, new)
        else:
            output = run_layers(**arguments)
        if cache._reads_padding():  # `generate` takes each row's prediction from the last column.
            last = [int(new.columns_of(row)[-1]) for row in range(len(new.counts))]
            hidden = pytree.tree_leaves(output)[0]
            hidden[:, -1] = hidden[range(len(last)), last]
        return output

    def _token_ids(self, call: Call) -> torch.Tensor:
        """[rows, columns], with marks for what has no id."""
        inputs, generation, held = _inputs.main_input(call.arguments), call.cache._generation, call.cache._batch.length
        if not call.is_known:
            return torch.full(inputs.shape[:2], UNKNOWN, device=inputs.device)
        if inputs.is_floating_point():
            return embedding_marks(inputs)
        if self.vision is None:
            return inputs
        prompt = generation.marked_prompt if generation else None
        if prompt is None or held >= prompt.shape[1]:
            return self.vision.marked_in_forward(inputs, call.arguments)
        part = prompt[:, held : held + call.width].repeat_interleave(call.rows // len(prompt), dim=0)
        return torch.cat([part.to(inputs.device), inputs[:, part.shape[1] :]], dim=1)

    def _read_again(self, cache: CompressedCache, long_reach: int | None) -> None:
        """The pass needs other frequencies than those of the cached keys.

        A RoPE goes by the furthest position of a call. So for the long ones, one more token is read and taken back.
        """
        before, device = cache._batch.contents, self.decoder.device
        if before.token_ids.min() < 0:
            raise ValueError(
                f"the model's RoPE changes at {self.rope_changes_at:,} tokens, so the cached ones must be read again, "
                "which takes input_ids without jumps in their positions; call cache.reset(), and give the whole text"
            )
        mask = torch.ones_like(before.token_ids, dtype=torch.bool) if before.mask is None else before.mask.cpu()
        positions = torch.zeros_like(before.token_ids)
        positions[mask] = torch.cat([before.row_positions(row) for row in range(len(mask))])
        inputs = {"input_ids": before.token_ids, "attention_mask": mask.long(), "position_ids": positions}
        fresh = CompressedCache(Batch(before.truncated(0)), self.decoder, cache._budget)
        if long_reach is not None:
            lasts = {"input_ids": 0, "attention_mask": 1, "position_ids": long_reach - 1}
            inputs = {name: torch.nn.functional.pad(x, (0, 1), value=lasts[name]) for name, x in inputs.items()}
            fresh.activate_past_recording(recurrent_states_to_keep=1)
        self._decode(fresh, **{name: x.to(device) for name, x in inputs.items()})
        cache._batch.contents = fresh._batch.contents.truncated(before.length)

    def _decode(self, cache: Any, **inputs: torch.Tensor) -> Any:
        with torch.no_grad():
            return self.decoder.forward(**inputs, **{str(cache_parameter(self.decoder)): cache})


@uncompiled
def _finish(batch: Batch) -> None:
    batch.finish(batch.states)


def _difference(geometry: Any, observation: Any) -> str:
    own = observation.geometry
    if geometry.layers != own.layers:
        return f"{geometry.layers} of them, not {own.layers}"
    pairs = enumerate(zip(geometry.heads, own.heads, strict=True))
    return next((f"layer {at} with {x}, not {y}" for at, (x, y) in pairs if x != y), "their states or sharing differ")


def _wrapped_modules(model: Any, decoder: Any) -> list[Any]:
    return [x for x in dict.fromkeys([decoder, model.base_model, model]) if x is decoder or cache_parameter(x)]


def _viewing_modules(model: Any, decoder: Any) -> list[Any]:
    multimodal = [model.base_model] if _pictures.vision_of(model, decoder) else []
    return [*multimodal, *filter(cache_parameter, decoder.modules())]


def install(model: Any, admission: Admission) -> None:
    install_views(_viewing_modules(model, admission.decoder))
    for module in _wrapped_modules(model, admission.decoder):
        RoutedForward.install(module, admission)


def uninstall(model: Any, decoder: Any) -> None:
    wrapped = [module for module in _wrapped_modules(model, decoder) if RoutedForward.is_installed(module)]
    if not all(map(RoutedForward.is_outermost, wrapped)):
        raise ValueError("disable: something else has wrapped the model's forward since enable; undo that first")
    for module in wrapped:
        RoutedForward.uninstall(module)
    uninstall_views(_viewing_modules(model, decoder))
    vars(decoder).pop("_longfold", None)
