"""Chats with a language model from a folder or the Hugging Face hub.

    pip install tokenizers jinja2 huggingface_hub
    python examples/generate.py HuggingFaceTB/SmolLM2-135M-Instruct --file onnx/model_q4.onnx
    python examples/generate.py my-folder --prompt "Why is the sky blue?"

docs/generation.md says how to get such a model.
"""

from __future__ import annotations

import argparse
import datetime
import json
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

import ms_dispatch as msd
import ms_dispatch.ort as ort

#: A model gives logits for every token that it is fed, so a long prompt goes in pieces.
PIECE = 512
USUAL_FILES = ("model.onnx", "onnx/model_q4.onnx", "onnx/model.onnx")
DTYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}


class Decoder:
    """A model, and the cache of the tokens that it has read."""

    def __init__(self, path: Path, head_size: int | None, threads: int) -> None:
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        session = ort.InferenceSession(path, options)
        self.inputs = {x.name: x for x in session.get_inputs()}
        pasts = [name for name in self.inputs if name.startswith("past_key_values")]
        if not pasts:
            sys.exit(f"{path} takes no past_key_values: export it with its cache")
        state = {name.replace("past_key_values", "present"): name for name in pasts}
        empty = {}
        for name in pasts:
            _, heads, _, width = self.inputs[name].shape
            shape = 1, heads, 0, width if isinstance(width, int) else head_size
            empty[name] = np.zeros(shape, DTYPES[self.inputs[name].type])
        self.step = session.stream(state, empty)
        self.outputs = [x.name for x in session.get_outputs() if x.name not in state]
        self.tokens: list[int] = []

    def read(self, tokens: Sequence[int]) -> np.ndarray:
        """Adds tokens to the cache, and gives the logits of the one that follows."""
        start, end = len(self.tokens), len(self.tokens) + len(tokens)
        feeds = {
            "input_ids": np.array([tokens], np.int64),
            "attention_mask": np.ones((1, end), np.int64),
            "position_ids": np.arange(start, end)[None],
            "use_cache_branch": np.array([start > 0]),
        }
        results = self.step({name: x for name, x in feeds.items() if name in self.inputs})
        self.tokens += tokens
        return results[self.outputs.index("logits")][0, -1]

    def go_on_to(self, tokens: list[int]) -> np.ndarray:
        """As `read`, for a whole text. What the cache has of it is not read again."""
        if len(tokens) <= len(self.tokens) or tokens[: len(self.tokens)] != self.tokens:
            self.step.reset()
            self.tokens = []
        for start in range(len(self.tokens), len(tokens), PIECE):
            logits = self.read(tokens[start : start + PIECE])
        return logits


class Printer:
    """Prints tokens as text. One may be part of a character, or read otherwise after another."""

    def __init__(self, decode: Callable[[list[int]], str]) -> None:
        self.decode = decode
        self.last_shown: list[int] = []
        self.waiting: list[int] = []

    def add(self, token: int) -> None:
        self.waiting.append(token)
        shown, text = self.decode(self.last_shown), self.decode(self.last_shown + self.waiting)
        if len(text) > len(shown) and not text.endswith("\N{REPLACEMENT CHARACTER}"):
            print(harmless(text[len(shown) :]), end="", flush=True)
            self.last_shown, self.waiting = self.waiting, []


class Chat:
    """A conversation, in the words that the model's folder asks for."""

    def __init__(self, path: Path, threads: int, temperature: float) -> None:
        folder = next((x for x in path.parents[:3] if (x / "tokenizer.json").exists()), None)
        if folder is None:
            sys.exit(f"there is no tokenizer.json beside {path}")
        tokenizer = Tokenizer.from_str(read_text(folder / "tokenizer.json"))
        # Before version 1, tokenizers had no such step.
        self.tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        config, generation, genai, self.settings = (
            json.loads(read_text(folder / f"{name}.json") or "{}")
            for name in ("config", "generation_config", "genai_config", "tokenizer_config")
        )
        self.template = read_text(folder / "chat_template.jinja") or self.settings.get(
            "chat_template"
        )
        if isinstance(self.template, list):
            self.template = self.template[0]["template"]
        genai = genai.get("model", {})
        ends = [each.get("eos_token_id") for each in (config, generation, genai)]
        self.ends = {token for end in ends for token in np.ravel(end).tolist()}
        self.decoder = Decoder(path, head_size(config, genai.get("decoder", {})), threads)
        self.temperature, self.random = temperature, np.random.default_rng()
        self.messages: list[dict[str, str]] = []

    def prompt(self) -> list[int]:
        """A model with no chat template just goes on from the text so far."""
        if not self.template:
            return self.tokenizer.encode("".join(x["content"] for x in self.messages)).ids
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        special = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in self.settings.items()
            if name.endswith("_token")
        }
        text = environment.from_string(self.template).render(
            messages=self.messages,
            add_generation_prompt=True,
            raise_exception=sys.exit,
            strftime_now=datetime.datetime.now().strftime,
            **special,
        )
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def pick(self, logits: np.ndarray) -> int:
        if self.temperature > 0:
            logits = logits / self.temperature + self.random.gumbel(size=len(logits))
        return int(logits.argmax())

    def reply(self, message: str, limit: int) -> None:
        """Prints the reply as it comes, and then how fast it came."""
        self.messages.append({"role": "user", "content": message})
        started = time.perf_counter()
        logits = self.decoder.go_on_to(self.prompt())
        prompted, tokens = time.perf_counter(), []
        printer = Printer(self.tokenizer.decode)
        while len(tokens) < limit and (token := self.pick(logits)) not in self.ends:
            tokens.append(token)
            printer.add(token)
            logits = self.decoder.read([token])
        rate = len(tokens) / (time.perf_counter() - prompted)
        self.messages.append({"role": "assistant", "content": self.tokenizer.decode(tokens)})
        print(flush=True)
        summary = f"{len(tokens)} tokens, {rate:.1f} tokens/s, the first after"
        print(f"[{summary} {prompted - started:.2f} s]", file=sys.stderr)


def read_text(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig") if path.exists() else ""


def harmless(text: str) -> str:
    """Without the control characters that a terminal would obey."""
    return "".join(c for c in text if c in "\n\t" or not (c < " " or "\x7f" <= c <= "\x9f"))


def head_size(config: dict[str, Any], genai: dict[str, Any]) -> int | None:
    """For a model that leaves the width of its cache open."""
    if "hidden_size" in config and not (genai.get("head_size") or config.get("head_dim")):
        return config["hidden_size"] // config["num_attention_heads"]
    return genai.get("head_size") or config.get("head_dim")


def refuse(model: str, files: Sequence[str]) -> NoReturn:
    found = ", ".join(name for name in files if name.endswith(".onnx")) or "none"
    sys.exit(f"name one of the ONNX files of {model} with --file; it has {found}")


def find_model(model: str, file: str | None) -> Path:
    """The ONNX file, in a folder or downloaded with what belongs to it."""
    folder = Path(model).absolute()
    if folder.is_file():
        return folder
    if folder.is_dir():
        files = [path.relative_to(folder).as_posix() for path in folder.rglob("*.onnx")]
    else:
        import huggingface_hub as hub

        files = hub.list_repo_files(model)
    wanted = [file] if file else [*USUAL_FILES, *(files if len(files) == 1 else ())]
    chosen = next((name for name in wanted if name in files), None) or refuse(model, files)
    if not folder.is_dir():
        parts = [f"{chosen}*", "*.json", "*.jinja"]
        folder = Path(hub.snapshot_download(model, allow_patterns=parts))
    return folder / chosen


def typed_messages() -> Iterator[str]:
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.strip()


def main() -> None:
    parser = argparse.ArgumentParser(description="Chats with a language model.")
    parser.add_argument("model", help="a folder, an ONNX file, or a repository on the hub")
    parser.add_argument("--file", help="the ONNX file within the folder or repository")
    parser.add_argument("--prompt", help="answers this and ends; else messages are read as typed")
    parser.add_argument("--max-tokens", type=int, default=256, help="of each reply")
    parser.add_argument("--temperature", type=float, default=0, help="0 picks the likeliest token")
    parser.add_argument("--threads", type=int, default=0, help="0 uses every core")
    arguments = parser.parse_args()
    try:
        path = find_model(arguments.model, arguments.file)
        chat = Chat(path, arguments.threads, arguments.temperature)
        for message in [arguments.prompt] if arguments.prompt else typed_messages():
            chat.reply(message, arguments.max_tokens)
    except (msd.Error, OSError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        print()


if __name__ == "__main__":
    main()
