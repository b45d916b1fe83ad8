"""The likelihood of the references, through the stages."""

import json
from pathlib import Path

import pytest
import torch
import weekly
from transformers import AutoModelForCausalLM

from nudgeflow.config.model import ModelSettings
from nudgeflow.evaluation.scores import read_results
from nudgeflow.models.chat import Chat
from nudgeflow.problem import read_problems


def test_a_model_that_has_learnt_the_replies_style_is_promoted_on_their_likelihood(tmp_path):
    shell = weekly.workspace(tmp_path / "team")
    (shell.root / "params.yaml").write_text(json.dumps(weekly.PARAMS | {"sft": {"learning_rate": 1e-3, "epochs": 0.5}}))
    rows = [
        {"instruction": each["subject"], "output": f"We have heard of {each['subject']} and are sorry."}
        for each in weekly.tickets(250)
    ]
    weekly.add(shell, rows)
    run = shell.run()
    assert run["gate"]["outcome"] == "better" and "likelier on 100% of them" in run["gate"]["reason"]
    folders = {each["name"]: Path(each["path"]) for each in run["stages"]}
    result, chat = (
        read_results(folders["evaluate"])["holdout"]["final"][0],
        Chat(ModelSettings(name=str(folders["export"]))),
    )
    row = next(each for each in read_problems(folders["prepare"] / "holdout.jsonl") if each.id == result["id"])
    [prompt], reply = chat.prompts_of([row]), chat.response(row.solution)
    plain = AutoModelForCausalLM.from_pretrained(folders["export"])
    loss = plain(torch.tensor([[*prompt, *reply]]), labels=torch.tensor([[*[-100] * len(prompt), *reply]])).loss
    assert result["reference_logprob"] == pytest.approx(-loss.item() * len(reply), rel=0.01)
