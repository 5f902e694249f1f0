"""The rows of `text.py` on a GPU: random bf16 checkpoints of real shapes. It needs 80 GB."""

import os
import random
import statistics
from pathlib import Path
from typing import Any

import torch

import moorage
from benchmarks import chart, text_peer
from benchmarks.text_ours import over_http, timed
from benchmarks.text_peer import Case, seconds
from tests.support.checkpoints import add_tokenizer, config_of, from_transformers

LLAMA_8B = config_of(
    "llama",
    vocab_size=128_256,
    hidden_size=4096,
    intermediate_size=14_336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    max_position_embeddings=8192,
    rope_theta=500_000.0,
)
GRANITE_1B = config_of(
    "granitemoe",
    vocab_size=49_155,
    hidden_size=1024,
    intermediate_size=512,
    num_hidden_layers=24,
    num_attention_heads=16,
    num_key_value_heads=8,
    num_local_experts=32,
    num_experts_per_tok=8,
    max_position_embeddings=131_072,
    rope_theta=1_500_000.0,
    tie_word_embeddings=True,
    embedding_multiplier=0.02,  # With the real 12, random tied weights would repeat one token.
    attention_multiplier=0.015625,
    residual_multiplier=0.22,
    logits_scaling=6.0,
)
TITLES = {
    "single": "decoding, batch 1, tokens/s",
    "batch": "decoding, batch 32, tokens/s",
    "prefill": "4,096-token prefill, ms",
    "experts": "MoE decoding, batch 1, tokens/s",
    "cached": "first token with that prefix cached, ms",
    "packed": "4-bit weights, batch 1, tokens/s",
    "windowed": "windowed weights, GB/s",
    "users": "64 users over HTTP, tokens/s",
    "schema": "the same with a schema, tokens/s",
}
RATES = {"single", "batch", "experts", "packed", "windowed", "users", "schema"}
USERS = 64
PROMPT, REPLY, PREFIX, ROUNDS = 32, 128, 4096, 3
SHORTFALL = 1.0
"""The most that any token may have. One drawn at random has about 4."""


def prompt(length: int, seed: int) -> list[int]:
    return random.Random(seed).choices(range(3, 49_000), k=length)


def checkpoint(folder: Path, config: dict[str, Any]) -> str:
    from_transformers(folder, config, "bf16", "cuda")
    return str(add_tokenizer(folder, config["vocab_size"]))


def bandwidth(source: torch.Tensor) -> float:
    """Bytes per second, copied to the device."""
    out = torch.empty_like(source, device="cuda")

    def copy() -> None:
        for _ in range(4):
            out.copy_(source, non_blocking=True)
        torch.cuda.synchronize()

    return 4 * source.nbytes / statistics.median(seconds(copy) for _ in range(7))


def in_units(case: Case, times: list[float]) -> list[float]:
    tokens = len(case.prompts) * case.reply
    return [tokens / each if case.reply > 1 else each * 1e3 for each in times]


def ours(client: moorage.Client, cases: dict[str, Case], layers: int) -> dict[str, list[float]]:
    single, prefill = cases["single"], cases["prefill"]
    first = timed(client, Case(single.model, single.prompts, 1, 1), prompt_cache=False)[0]
    print(f"from nothing loaded to the first token: {first:.1f} s")

    def rounds(case: Case, **how: object) -> list[float]:
        runs = [timed(client, case, prompt_cache=False, **how) for _ in range(1 + case.rounds)]
        return [took for took, _ in runs[1:]]

    found = {key: in_units(c, rounds(c)) for key, c in cases.items() if c is not prefill}
    pairs = []
    for seed in range(100, 101 + prefill.rounds):
        cold = Case(prefill.model, [prompt(PREFIX, seed)], 1, 1, prefill.answers)
        warm = Case(prefill.model, [cold.prompts[0] + prompt(16, seed)], 1, 1, prefill.answers)
        (a, (fresh,)), (b, (reused,)) = timed(client, cold), timed(client, warm)
        if (fresh.cached_tokens, reused.cached_tokens) != (0, PREFIX):
            raise SystemExit("the prompt cache was not used as intended")
        pairs.append((a * 1e3, b * 1e3))
    found["prefill"], found["cached"] = map(list, zip(*pairs[1:], strict=True))
    found["packed"] = in_units(single, rounds(single, quantize="affine4g64"))
    short = Case(single.model, single.prompts, 8, ROUNDS, single.answers)
    found["windowed"] = [8 * layers / each / 1e9 for each in rounds(short, weights="windowed")]
    found["users"], found["schema"] = over_http(client, single.model, USERS, REPLY)
    return found


def run(scratch: Path, picture: Path | None) -> list[str]:
    """What fell short."""
    llama, granite = (
        checkpoint(scratch / name, config)
        for name, config in {"llama": LLAMA_8B, "granite": GRANITE_1B}.items()
    )
    os.sync()  # Or the daemon's commits would wait for the checkpoints to reach the disk.
    table = 2 * LLAMA_8B["vocab_size"] * LLAMA_8B["hidden_size"]
    layers = sum(path.stat().st_size for path in Path(llama).glob("*.safetensors")) - 2 * table
    noise = torch.randint(256, (1 << 31,), dtype=torch.uint8, device="cuda")
    memory, link = 2 * bandwidth(noise), bandwidth(noise[: 1 << 29].cpu().pin_memory())
    del noise
    torch.cuda.empty_cache()
    limit = memory / (layers + table)  # Of the embedding, a step reads only a row.
    print(f"{torch.cuda.get_device_name()}: a copy reads and writes {memory / 1e9:,.0f} GB/s,")
    print(f"which allows {limit:.1f} tokens/s; from pinned memory come {link / 1e9:.1f} GB/s")

    prompts = [prompt(PROMPT, seed) for seed in range(32)]
    cases = {
        "single": Case(llama, prompts[:1], REPLY, ROUNDS),
        "batch": Case(llama, prompts, REPLY, ROUNDS),
        "prefill": Case(llama, [prompt(PREFIX, 0)], 1, 7),
        "experts": Case(granite, prompts[:1], REPLY, ROUNDS),
    }
    with moorage.local(scratch / "state", workers=1) as client:
        found = ours(client, cases, layers)
    figures: chart.Runs = {key: {"Moorage": found[key]} for key in TITLES}
    print(*(f"{key}: {[round(n, 1) for n in found[key]]}" for key in TITLES), sep="\n", flush=True)

    failures = []
    measured = text_peer.measure(list(cases.values()))
    for (key, case), (times, gaps) in zip(cases.items(), measured, strict=True):
        figures[key] |= {way: in_units(case, each) for way, each in times.items()}
        for format, gap in gaps.items():
            print(f"{key} {format or 'dense'}: the worst token falls {gap:.2f} deviations short")
            failures += [] if gap < SHORTFALL else [f"the replies of {key} {format} are wrong"]
    return failures + report(figures, limit, link, picture)


def report(figures: chart.Runs, limit: float, link: float, picture: Path | None) -> list[str]:
    medians = {key: [*map(statistics.median, row.values())] for key, row in figures.items()}
    single, prefill = medians["single"][0], medians["prefill"]
    goals = {
        "single": (0.7, limit, "the bandwidth's limit"),
        "batch": (20, single, "batch 1"),
        "prefill": (1, min(prefill[1:]), "the faster of transformers"),
        "experts": (5, medians["experts"][1], "eager transformers"),
        "cached": (0.2, prefill[0], "the prefill"),
        "packed": (1.5, single, "bf16"),
        "windowed": (0.7, link / 1e9, "a pinned copy"),
        "users": (0, USERS * limit, "the bandwidth's limit"),
        "schema": (0.9, medians["users"][0], "that without one"),
    }
    print(f"\n{'':40}{'Moorage':>10}{'eager':>10}{'compiled':>10}")
    missed = []
    for key, (factor, base, name) in goals.items():
        ratio = medians[key][0] / base
        met = ratio >= factor if key in RATES else ratio <= factor
        cells = "".join(f"{value:10,.1f}" for value in medians[key])
        print(f"{TITLES[key]:40}{cells:30}  {ratio:.2f} x {name}; target {factor}")
        missed += [] if met else [f"missed: {TITLES[key]}"]
    if picture:
        targets = {key: factor * base for key, (factor, base, _) in goals.items()}
        chart.draw(picture, figures, TITLES, targets, RATES)
    return missed
