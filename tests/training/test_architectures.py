"""The packed trainer and the tree sampler against each model's own forward pass, on the best device present."""

import itertools
import random

import pytest
import sums
import torch
from plain_models import GROUPED, SMALL, naive_logprobs
from seeds import seed
from transformers import AutoConfig, AutoModelForCausalLM

from nudgeflow.config.model import ModelSettings
from nudgeflow.models.hardware import pick_hardware
from nudgeflow.models.loading import load_model
from nudgeflow.models.network import Network
from nudgeflow.models.prefix_tree import build_tree, split_by_budget
from nudgeflow.models.sample import Sample
from nudgeflow.models.tiny import tiny_tokenizer
from nudgeflow.models.world import World
from nudgeflow.sampling import Request, open_engine
from nudgeflow.training.policy import Policy

EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
# For each: what it adds to the config, and whether it takes a prefix tree.
ARCHITECTURES = {
    "llama": (GROUPED, True),
    "qwen2": (GROUPED, True),
    "qwen3": (GROUPED | {"tie_word_embeddings": True}, True),
    "mistral": (GROUPED | {"sliding_window": 20}, True),
    "granite": (GROUPED | {"logits_scaling": 4.0}, True),
    "gpt2": ({}, True),
    "phimoe": (GROUPED | {"sliding_window": 20, "num_local_experts": 3}, True),
    "qwen2_moe": (GROUPED | EXPERTS | {"sliding_window": 20, "use_sliding_window": True}, True),  # every other layer
    "olmoe": (GROUPED | EXPERTS | {"sliding_window": 20}, True),  # its mask ignores the window
    "llama4_text": (GROUPED | {"attention_chunk_size": 20, "intermediate_size_mlp": 96, "num_local_experts": 2}, False),
    "gemma2": (GROUPED, False),
    "bloom": ({}, False),
    "mamba": ({"state_size": 4}, False),
}


@pytest.fixture(scope="module", params=ARCHITECTURES)
def architecture(request, tmp_path_factory):
    extra, takes_trees = ARCHITECTURES[request.param]
    torch.manual_seed(seed())
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(request.param, **SMALL, **extra)).eval()
    folder = tmp_path_factory.mktemp(request.param)
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return model, ModelSettings(name=str(folder)), takes_trees


def groups_of_samples():
    """Three prompts with one system prompt; responses that share openings, repeat, or contain one another."""
    rng = random.Random(seed())

    def tokens(count):
        return tuple(rng.randrange(2, 258) for _ in range(count))

    system, samples = tokens(5), []
    for length in (1, 30, 140):
        prompt, opening = system + tokens(length), tokens(6)
        for response in (opening + tokens(40), opening + tokens(9), opening, opening, tokens(1)):
            samples.append(Sample.of(prompt, response))
    return samples


@pytest.mark.parametrize("recompute", [False, True])
def test_packed_logprobs_and_gradients_equal_the_naive_ones(architecture, recompute, tmp_path, caplog):
    model, settings, takes_trees = architecture
    job = sums.job(tmp_path, model=settings, activation_checkpointing=recompute)
    policy = Policy(settings, job, pick_hardware(job.compute), World())
    policy.chunk = 50
    assert policy.network.takes_trees == takes_trees
    assert ("padded batches" in caplog.text) != takes_trees

    samples = groups_of_samples()
    packed = policy(samples, 0.7).logprobs_S.cpu()
    naive = torch.cat([naive_logprobs(model, sample, 0.7) for sample in samples])
    torch.testing.assert_close(packed, naive, atol=2e-4, rtol=0)

    weights = torch.randn(len(naive), generator=torch.Generator().manual_seed(seed()))
    model.zero_grad()
    (naive @ weights).backward()
    (packed @ weights).backward()
    ours = torch.cat([each.grad.flatten().cpu() for each in policy.network.model.parameters()])
    theirs = torch.cat([each.grad.flatten() for each in model.parameters()])
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()


@torch.no_grad()
def test_sampler_logprobs_equal_the_models(architecture):
    model, settings, _ = architecture
    engine = open_engine(settings, sums.EXACT, stop_ids=frozenset(range(8)))
    prompts = [(9, 10, 11, 12, *range(20, 20 + length)) for length in (1, 3, 17, 40, 90)]
    shapes = itertools.product(prompts, (30, 2, 45))  # the short ones reach their limit, and most long ones stop
    requests = [Request(prompt, limit, seed(n)) for n, (prompt, limit) in enumerate(shapes)]
    first = engine.generate(requests, 0.8)
    # As after a review: some rows are cut, corrected and resumed, with their lanes still in the cache.
    resumed = [
        Request(request.prompt, 12, seed(99), (*done.tokens[: len(done.tokens) // 2], *[50, 51][: index % 3]))
        for index, (request, done) in enumerate(zip(requests, first, strict=True))
        if index > 7
    ]
    for request, done in zip(requests + resumed, first + engine.generate(resumed, 0.8), strict=True):
        context = request.prompt + request.prefix
        expected = naive_logprobs(model, Sample.of(context, done.tokens), 0.8)
        torch.testing.assert_close(torch.tensor(done.logprobs), expected, atol=3e-4, rtol=0)
        assert done.finished == (done.tokens[-1] < 8)
        assert done.finished or len(done.tokens) == request.max_tokens
        assert all(token >= 8 for token in done.tokens[:-1])
    assert 0 < sum(done.finished for done in first) < len(first)


def test_the_probe_decides_alike_in_bfloat16_and_leaves_the_weights_as_they_were(architecture):
    _, settings, takes_trees = architecture
    model = load_model(settings, torch.bfloat16)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    assert Network(model).takes_trees == takes_trees
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_a_tree_holds_each_distinct_prefix_once():
    sequences = [sample.tokens for sample in groups_of_samples()]
    tree = build_tree(sequences)
    assert len(tree.tokens_N) == len({each[:end] for each in sequences for end in range(1, len(each) + 1)})
    assert [tuple(tree.tokens_N[path]) for path in tree.paths] == sequences


@pytest.mark.parametrize("shared", [True, False])
def test_micro_batches_cover_every_sample_within_the_budget(shared):
    samples = groups_of_samples()
    batches = split_by_budget(samples, 160, shared=shared)
    assert sorted(index for batch in batches for index in batch) == list(range(len(samples)))
    for batch in batches:
        sequences = [samples[index].tokens for index in batch]
        size = len(build_tree(sequences).tokens_N) if shared else len(batch) * max(map(len, sequences))
        assert size <= 160 or len(batch) == 1
