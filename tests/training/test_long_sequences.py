"""Models whose positions depend on the sequence's length, against plain transformers on each row alone."""

import copy
import random

import pytest
import sums
import torch
from plain_models import GROUPED, SMALL, naive_logprobs
from seeds import seed
from transformers import AutoConfig, AutoModelForCausalLM

from nudgeflow.config.model import ModelSettings
from nudgeflow.errors import InputError
from nudgeflow.models.hardware import pick_hardware
from nudgeflow.models.prefix_tree import split_by_budget
from nudgeflow.models.sample import Sample
from nudgeflow.models.scorer import Scorer
from nudgeflow.models.tiny import tiny_tokenizer
from nudgeflow.sampling import Request, open_engine
from nudgeflow.sampling.builtin.mixture import MixtureEngine

THRESHOLD = 24
ORIGINAL = {"original_max_position_embeddings": THRESHOLD}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "factor": 4.0} | ORIGINAL
DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": THRESHOLD}
YARN = {"rope_type": "yarn", "factor": 4.0, "llama_4_scaling_beta": 0.5} | ORIGINAL
CONFIGS = {
    "phi3": {"rope_parameters": LONGROPE} | ORIGINAL,
    "phimoe": {"rope_parameters": LONGROPE | {"short_mscale": 1.0, "long_mscale": 1.3}, "num_local_experts": 3},
    "llama": DYNAMIC,
    "gemma2": DYNAMIC,  # on padded batches
    "ministral3": {"rope_parameters": YARN, "max_position_embeddings": 4 * THRESHOLD},  # scales queries by position
    "llama4_text": {"floor_scale": THRESHOLD, "no_rope_layers": [0, 0], "attn_scale": 1.0, "intermediate_size_mlp": 96},
}


def saved(kind, folder):
    torch.manual_seed(seed())
    config = AutoConfig.for_model(kind, **SMALL, **GROUPED, **copy.deepcopy(CONFIGS[kind]))
    model = AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return model, ModelSettings(name=str(folder))


@pytest.fixture(scope="module", params=CONFIGS)
def model(request, tmp_path_factory):
    """A function that gives a fresh copy, since dynamic RoPE remembers its longest input; and the settings."""
    plain, settings = saved(request.param, tmp_path_factory.mktemp(request.param))
    return lambda: copy.deepcopy(plain), settings


def tokens(count):
    return tuple(random.Random(seed()).choices(range(8, 258), k=count))


SAMPLES = [Sample(tokens(length), range(5, length)) for length in (70, 12, 40, THRESHOLD + 1, THRESHOLD, THRESHOLD - 1)]


@torch.no_grad()
def test_the_trainer_scores_each_row_as_transformers_does_alone(model):
    fresh, settings = model
    scorer = Scorer.frozen(settings, pick_hardware(sums.EXACT))
    expected = torch.cat([naive_logprobs(fresh(), sample, 1.0) for sample in SAMPLES])
    torch.testing.assert_close(scorer(SAMPLES, 1.0).logprobs_S.cpu(), expected, atol=2e-4, rtol=0)


@torch.no_grad()
def test_the_sampler_gives_each_row_what_generate_does_alone(model):
    fresh, settings = model
    engine = open_engine(settings, sums.EXACT, stop_ids=frozenset({0}))
    shapes = [(60, 4), (40, 4), (20, 10), (20, 4), (6, 14), (THRESHOLD, 3)]
    requests = [Request(tokens(length), limit, seed=0) for length, limit in shapes]
    for request, done in zip(requests, engine.generate(requests, 0.0), strict=True):
        options = {"max_new_tokens": request.max_tokens, "output_logits": True, "return_dict_in_generate": True}
        plain = fresh().generate(torch.tensor([request.prompt]), **options)
        expected = torch.cat(plain.logits).log_softmax(-1).max(-1)
        assert done.tokens == expected.indices.tolist()
        torch.testing.assert_close(torch.tensor(done.logprobs), expected.values, atol=3e-4, rtol=0)


def test_a_long_sample_gets_a_micro_batch_of_its_own():
    batches = split_by_budget(SAMPLES, 1000, shared=True, alone_above=THRESHOLD)
    assert sorted(map(sorted, batches)) == [[0], [1, 4, 5], [2], [3]]


def test_mentor_refuses_to_sample_past_the_threshold(tmp_path):
    _, settings = saved("phi3", tmp_path)
    engine = MixtureEngine(settings, settings, sums.EXACT, frozenset({0}))
    assert len(engine.generate_mixed([Request(tokens(20), 4, 0)], 1.0, 1.5)[1]) > 0
    with pytest.raises(InputError, match="past 24 tokens"):
        engine.generate_mixed([Request(tokens(20), 5, 0)], 1.0, 1.5)
