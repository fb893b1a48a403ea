"""The chat example, on a model that counts: each token is followed by the next word."""

import json
import subprocess
import sys

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.support.models import model, node
from tests.support.needs import ROOT

WORDS = ["one", "two", "three", "four", "five", "six", "<end>", "<user>"]
TEMPLATE = (
    "{% for m in messages %}{{ '<user> ' if m.role == 'user' }}{{ m.content }} "
    "{{ eos_token ~ ' ' if m.role == 'assistant' }}{% endfor %}"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<user>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    files = {
        "config": {"eos_token_id": [6], "hidden_size": 16, "num_attention_heads": 2},
        "tokenizer_config": {"chat_template": TEMPLATE, "eos_token": {"content": "<end>"}},
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content), encoding="utf-8-sig")
    nodes = [
        node("Gather", "table input_ids", "logits"),
        node("Unsqueeze", "logits one", "key"),
        node("Concat", "past_key_values.0.key key", "present.0.key", axis=2),
    ]
    inputs = {
        "input_ids": (np.int64, [1, "new"]),
        "past_key_values.0.key": (np.float32, [1, 1, "past", "width"]),
    }
    constants = {"table": np.roll(np.eye(8, dtype=np.float32), 1, axis=1), "one": [1]}
    (folder / "counter.onnx").write_bytes(model(nodes, inputs, constants, "present.0.key logits"))
    return folder


def chat(*arguments, typed=""):
    command = [sys.executable, ROOT / "examples/generate.py", *arguments]
    return subprocess.run(command, input=typed, capture_output=True, text=True, timeout=60)


def test_it_answers_each_message(folder):
    done = chat(folder, "--max-tokens", "3", typed="four\n\none\n")
    assert done.stdout == "five six\ntwo three four\n", done.stderr
    assert done.stderr.count("tokens/s") == 2


def test_a_file_that_is_not_there_is_refused(folder):
    done = chat(folder, "--file", "other.onnx", "--prompt", "one")
    assert done.returncode == 1 and "it has counter.onnx" in done.stderr
