"""What each rank runs for test_distributed.py. Every rank also works alone, to have the result of one process."""

import os
import sys
from datetime import timedelta
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from plug_in_support import assert_same_generation, generate, left_padding, relative_error
from tiny_models import random_tokens, tiny_model

import longfold as lf
import longfold.distributed
from longfold.transformers import enable


def tokens(count, seed):
    return torch.randn(count, 8, 64, generator=torch.Generator().manual_seed(seed)).split([4, 2, 2], dim=1)


def sequences(**options):
    return [kind(1, 2, 64, device="cpu", **options).sequence() for kind in (longfold.distributed.Cache, lf.Cache)]


def check_results_equal_one_processs():
    scores = {"softcap": 5.0, "sink_logits": [0.0, 3.0, 1.0, -1.0], "return_lse": True}
    for options in [
        {},
        {"keys": "f16", "values": "f16"},
        {"keys": "bf16", "values": "tq2", "hot_tokens": 5},
        {"window": 90},
    ]:
        both = sequences(**options)
        for seed, count in enumerate([30, 700, 1, 1, -3, 64, 0 if "window" in options else -500, 300, 1]):
            if count <= 0:
                both = [each.fork() for each in both]
                for each in both:
                    each.truncate(each.length() + count)
                continue
            q, k, v = tokens(count, seed)
            results = [(*each.step(0, q, k, v, **scores), each.attend(0, q[-1:])) for each in both]
            assert max(map(relative_error, *results)) < 2e-3
            assert both[0].length() == both[1].length()


def check_shares_and_traffic():
    sharded, alone = sequences()
    traffic = []
    for count in (1000, 60_000):
        _, k, v = tokens(count, 0)
        for each in (sharded, alone):
            each.append(0, k, v)
        with patch.object(dist, "all_gather", wraps=dist.all_gather) as all_gather:
            sharded.step(0, *tokens(1, 1))
        traffic.append([call.args[1].nbytes for call in all_gather.call_args_list])
    assert traffic == [[136, 4 * 4 * (64 + 1)]] * 2
    assert sharded.cache.nbytes * dist.get_world_size() == pytest.approx(alone.cache.nbytes, rel=0.05)


def check_that_one_ranks_failure_is_everyones():
    sequence, (q, k, v) = sequences()[0], tokens(400, 0)
    sequence.append(0, k, v)
    expected, is_odd_one = sequence.attend(0, q[:1]), dist.get_rank() == 1
    with pytest.raises(ValueError if is_odd_one else lf.DeviceError, match="NaN" if is_odd_one else "failed on rank 1"):
        sequence.step(0, q, k * (torch.nan if is_odd_one else 1), v)
    with pytest.raises(ValueError, match="made another call"):
        sequence.step(0, *tokens(2 if is_odd_one else 1, 0))
    with pytest.raises(ValueError, match="made another call"):
        sequence.step(0, *tokens(1, 0), token_ids=[is_odd_one])
    with pytest.raises(ValueError, match="made another call"):
        sequence.attend(0, q[:1], scale=1.0 + is_odd_one)
    with pytest.raises(ValueError, match="use step"):
        sequence.attend(0, q)
    assert torch.equal(sequence.attend(0, q[:1]), expected)


def check_ranks_that_disagree():
    is_odd_one, cache = dist.get_rank() == 1, sequences()[0].cache
    both = cache.sequence(), cache.sequence()
    for seed, sequence in enumerate(both):
        sequence.append(0, *tokens(400, seed)[1:])
    with pytest.raises(ValueError, match=r"rank 1 .* another history"):
        both[is_odd_one].step(0, *tokens(1, 2))
    with pytest.raises(ValueError, match="rank 1 made another call"):
        both[0].step(0, *tokens(1, int(is_odd_one)))
    both[0].step(0, *(x * (1 + 0.01 * is_odd_one) for x in tokens(1, 2)))  # As other hardware might round.

    model, prompts = tiny_model(), random_tokens(2, 301)
    cache = enable(model, device="cpu", group=dist.group.WORLD)
    generate(model, prompts[:, :300], cache, max_new_tokens=1)
    cache.batch_select_indices(torch.tensor([int(is_odd_one)]))
    with pytest.raises(ValueError, match="another history"):
        model(prompts[:1, 300:], past_key_values=cache)
    cache.reset()
    with pytest.raises(ValueError, match="rank 1 has other tokens"):
        model(inputs_embeds=torch.full((1, 3, 64), 1 + 0.001 * is_odd_one), past_key_values=cache)
    generate(model, prompts[:1, :300], cache, max_new_tokens=1)
    model.model.layers[1].mlp.down_proj.weight.data[3] *= 1 + is_odd_one
    for each in (cache, enable(model, device="cpu", group=dist.group.WORLD)):
        with pytest.raises(ValueError, match="rank 1 has other weights"):
            generate(model, prompts[:1], each)
    assert cache.get_seq_length() == 300


def check_the_plug_in():
    prompt, mask = random_tokens(2, 400), left_padding([0, 70], 400)
    for architecture, options in [("llama", {"num_beams": 2}), ("gpt-oss", {"prefill_chunk_size": 150})]:
        model = tiny_model(architecture)
        caches = [enable(model, "f16", device="cpu", group=group) for group in (dist.group.WORLD, None)]
        assert_same_generation(*(generate(model, prompt, cache, mask, max_new_tokens=3, **options) for cache in caches))
    caches = [enable(model, "int4", device="cpu", group=group) for group in (dist.group.WORLD, None)]
    found, expected = (generate(model, prompt, cache, mask, max_new_tokens=2).logits[1] for cache in caches)
    assert relative_error(found, expected) < 2e-3
    assert caches[0].errors == pytest.approx(caches[1].errors)
    with pytest.raises(ValueError, match="sharded"):
        caches[0].save("never")


def check_training():
    alone, model = tiny_model("qwen3.5").train(), tiny_model("qwen3.5").train()
    batch = random_tokens(dist.get_world_size(), 70)
    alone(batch, labels=batch).loss.backward()
    enable(model, device="cpu")
    own = batch[dist.get_rank()][None]
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    parallel(own, labels=own).loss.backward()
    for found, expected in zip(model.parameters(), alone.parameters(), strict=True):
        assert relative_error(found.grad, expected.grad) < 1e-3


def check_a_dead_rank():
    sequence = sequences()[0]
    sequence.append(0, *tokens(500, 0)[1:])
    dist.barrier()
    if dist.get_rank() == dist.get_world_size() - 1:
        os._exit(0)
    with pytest.raises(lf.DeviceError, match="a rank has died"):
        sequence.step(0, *tokens(1, 1))
    assert sequence.length() == 500


if __name__ == "__main__":
    torch.set_num_threads(1)
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    check_results_equal_one_processs()
    check_shares_and_traffic()
    check_that_one_ranks_failure_is_everyones()
    check_ranks_that_disagree()
    check_the_plug_in()
    check_training()
    check_a_dead_rank()
    sys.stdout.write("passed\n")
    sys.stdout.flush()
    os._exit(0)  # The group can no longer be shut down.
