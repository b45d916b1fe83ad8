from collections import Counter

import pytest
import sums
import torch
from seeds import seed

from nudgeflow.config.model import EngineSettings, ModelSettings
from nudgeflow.errors import InputError
from nudgeflow.models.chat import Chat
from nudgeflow.models.loading import load_model, model_at
from nudgeflow.models.tiny import tiny_model, tiny_tokenizer
from nudgeflow.sampling import Request, open_engine, respond
from nudgeflow.sampling.builtin import choice


def test_tokens_are_drawn_in_proportion_to_their_probability():
    probabilities = torch.tensor([[0.5, 0.0, 0.125, 0.375], [0.0, 1.0, 0.0, 0.0]])
    evenly = [index / 800 + 1e-4 for index in range(800)]
    picked = choice.pick(probabilities.log(), [0] * 800 + [1, 1], [*evenly, 0.0, 0.9999999]).tolist()
    assert Counter(picked[:800]) == {0: 400, 2: 100, 3: 300}
    assert picked[800:] == [1, 1]


def test_a_completion_does_not_depend_on_its_batch_or_on_the_memory(sft, problems):
    model = model_at(sums.TINY, sft / "model")
    chat = Chat(model)
    prompts = chat.prompts([problem.messages for problem in problems[:6]])
    requests = [Request(prompt, 28, seed(10 * row + n)) for row, prompt in enumerate(prompts) for n in range(4)]
    engine = open_engine(model, sums.EXACT, chat.stop_ids)
    together = [done.tokens for done in engine.generate(requests, 1.0)]
    cramped = sums.EXACT.model_copy(update={"engine": EngineSettings(kind="builtin", memory_share=1e-9)})
    in_waves = open_engine(model, cramped, chat.stop_ids).generate(requests, 1.0)
    assert [done.tokens for done in in_waves] == together
    assert [engine.generate([request], 1.0)[0].tokens for request in requests[:5]] == together[:5]
    assert len({tuple(tokens) for tokens in together}) > len(prompts)


def test_greedy_answers_are_those_of_generate(sft, problems):
    ours = respond(sums.TINY, sums.EXACT, sft / "model", problems[:5], max_new_tokens=28)
    settings = model_at(sums.TINY, sft / "model")
    model, chat = load_model(settings, torch.float32), Chat(settings)
    for problem, [response] in zip(problems, ours, strict=False):
        [prompt] = chat.prompts([problem.messages])
        tokens = model.generate(torch.tensor([prompt]), max_new_tokens=28)[0, len(prompt) :].tolist()
        assert (response.text, response.tokens) == (chat.text(tokens), len(tokens))
        assert response.truncated == (tokens[-1] != chat.end_of_turn)
    assert not all(response.truncated for [response] in ours)


def saved(folder, template):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    tiny_model().save_pretrained(folder)
    return str(folder)


def test_a_model_without_a_template_gets_a_plain_one(tmp_path):
    chat = Chat(ModelSettings(name=saved(tmp_path, None)))
    assert chat.text(chat.prompts([[{"role": "user", "content": "Hi"}]])[0]) == "User:\nHi\n\nAssistant:\n"
    assert chat.response("ok")[-1] == chat.tokenizer.eos_token_id


def test_a_response_ends_with_the_templates_token_not_the_tokenizers(tmp_path):
    template = "{% for m in messages %}{{ m.content }}<|assistant|>\n{% endfor %}{{ mood }}"
    chat = Chat(ModelSettings(name=saved(tmp_path, template), template_options={"mood": "calm"}))
    assert chat.response("ok")[-1] == 1
    assert chat.stop_ids == {0, 1}
    assert chat.text(chat.prompts([[{"role": "user", "content": "Hi"}]])[0]).endswith("calm")


def test_special_tokens_in_a_solution_stay_text():
    chat = Chat(sums.TINY)
    assert chat.text(chat.response("a<|end|>b")) == "a<|end|>b"


def test_a_prompt_that_fills_the_context_is_refused():
    assert Chat(sums.TINY).room(8190, 100) == 2
    with pytest.raises(InputError, match="max_prompt_tokens"):
        Chat(sums.TINY).room(8192, 100)
