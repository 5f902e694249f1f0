"""How each engine is started, and how its requests differ from OpenAI's."""

import json
import os
import shutil
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from moorage_protocol.chats import Json
from moorage_protocol.host.daemon_config import command
from moorage_protocol.host.engine_settings import KNOWN, EngineSettings

_LAUNCHERS = "moorage_workers.inference.outside.launchers"


@dataclass(frozen=True)
class Recipe:
    name: str
    program: tuple[str, ...]
    args: tuple[str, ...]
    formats: Mapping[str, tuple[str, ...]]
    """With the further arguments that each takes."""
    on_device: Mapping[str, tuple[str, ...]] = field(
        default_factory=lambda: {"cpu": (), "cuda": ()}
    )
    own_args: tuple[str, ...] = ()
    """From the settings. They come last, so that they win."""
    health: str = "/health"
    key_variable: str = ""
    packages: tuple[str, ...] = ()
    """Those beside the worker that it needs."""
    adapt: Callable[[Json, int], Json] = lambda body, context: body
    uncached: Json = field(default_factory=dict)
    """What a request adds, to do without the prompt cache."""
    overfills: bool = False
    """It takes more turns than its state holds, and then fails them all."""
    splits: bool = True
    """Its command says on how many GPUs it runs."""

    def command(self, format: str, device: str) -> tuple[str, ...]:
        more = *self.formats[format], *self.on_device.get(device, ()), *self.own_args
        return *self.program, *self.args, *more


def _for_llama(body: Json, context: int) -> Json:
    """Its own defaults would apply top_k, min_p and any that the file names."""
    neutral = {"top_k": 0, "min_p": 0, "repeat_last_n": -1, "return_progress": True}
    return neutral | {"repeat_penalty": body.pop("repetition_penalty", 1.0)} | body


def _for_transformers(body: Json, context: int) -> Json:
    """It draws only if told to, and by itself ends a reply at 1,024 tokens."""
    moved = {key: body.pop(key) for key in ("top_k", "min_p", "repetition_penalty") if key in body}
    config = {"do_sample": body["temperature"] > 0, "top_k": 0} | moved
    if "max_tokens" not in body:
        config |= {"max_new_tokens": None, "max_length": context}
    return body | {"generation_config": json.dumps(config)}


def _words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


_RECIPES = (
    Recipe(
        "vllm",
        ("vllm",),
        _words(
            "serve {model} --uds {socket} --dtype {dtype} --max-model-len {context} "
            "--gpu-memory-utilization {memory_fraction} --disable-uvicorn-access-log "
            "--tensor-parallel-size {gpus}"
        ),
        {
            "safetensors": _words(
                "--enable-prefix-caching --enable-prompt-tokens-details "
                "--enable-auto-tool-choice --tool-call-parser hermes"
            ),
            "safetensors-embeddings": _words("--runner pooling"),
        },
        {"cuda": ()},
        key_variable="VLLM_API_KEY",
    ),
    Recipe(
        "sglang",
        ("sglang",),
        _words(
            "serve --model-path {model} --host 127.0.0.1 --port {port} --config {key_config} "
            "--dtype {dtype} --context-length {context} --max-total-tokens {tokens} "
            "--mem-fraction-static {memory_fraction} --tp-size {gpus}"
        ),
        {"safetensors": ("--enable-cache-report",), "safetensors-embeddings": ("--is-embedding",)},
        {"cuda": ()},
    ),
    Recipe(
        "llama.cpp",
        ("llama-server",),
        _words(
            "--model {model} --host {socket} --threads {threads} --fit off --kv-unified "
            "--cache-ram 0 --no-ui --no-slots --offline"
        ),
        {
            "gguf": _words("--ctx-size {tokens} --parallel 16 --jinja --no-prefill-assistant"),
            "gguf-embeddings": _words(
                "--embeddings --ctx-size {context} --batch-size {context} --ubatch-size {context}"
            ),
        },
        {
            "cpu": _words("--device none"),
            "cuda": _words("--device {cuda_devices} --n-gpu-layers 999"),
        },
        key_variable="LLAMA_API_KEY",
        adapt=_for_llama,
        uncached={"cache_prompt": False},
        overfills=True,
    ),
    Recipe(
        "transformers",
        tuple(command(f"{_LAUNCHERS}.transformers_serve")),
        _words("{socket} {model} --device {device_map} --dtype {dtype} --max-model-len {context}"),
        {"safetensors": (), "adapter": ()},
        packages=("transformers", "torch", "accelerate", "fastapi", "uvicorn", "openai"),
        adapt=_for_transformers,
    ),
    Recipe(
        "sentence-transformers",
        tuple(command(f"{_LAUNCHERS}.sentence_server")),
        _words("{socket} {model} {device} {dtype}"),
        {"safetensors-embeddings": ()},
        packages=("sentence-transformers", "transformers", "torch"),
        splits=False,
    ),
)
_BY_NAME = {recipe.name: recipe for recipe in _RECIPES}
assert tuple(_BY_NAME) == KNOWN


def _located(program: str) -> str:
    folders = os.pathsep.join((os.path.dirname(sys.executable), *os.get_exec_path()))
    return shutil.which(os.path.expanduser(program), path=folders) or program


def recipe_of(settings: EngineSettings) -> Recipe:
    """Its program is an absolute path, if there is such a program."""
    if (recipe := _BY_NAME.get(settings.name)) is None:
        recipe = Recipe(
            *(settings.name, settings.command, (), dict.fromkeys(settings.formats, ())),
            health=settings.health,
            key_variable=settings.key_variable,
            overfills=any("{tokens}" in word for word in settings.command + settings.args),
            splits=any("{gpus}" in word for word in settings.command + settings.args),
        )
    program = _located(settings.program or recipe.program[0]), *recipe.program[1:]
    return replace(recipe, program=program, own_args=settings.args)
