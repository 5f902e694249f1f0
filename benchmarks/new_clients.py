"""How long a new client waits for its first PyTorch result, with and without a template."""

import statistics
import sys
import tempfile
import time

import moorage

TARGET_SECONDS = 1.0


def product() -> tuple[float, str]:
    import torch

    device = "cuda" if moorage.context().gpu else "cpu"
    ones = torch.ones(512, 512, device=device)
    return (ones @ ones)[0, 0].item(), device


def first_result(state: str) -> tuple[float, str]:
    """From connecting, so with the pinning of its code."""
    start = time.perf_counter()
    with moorage.connect(state) as client:
        value, device = client.submit(product).result()
        assert value == 512
        return time.perf_counter() - start, device


def has_template(state: str) -> bool:
    with moorage.connect(state) as client:
        return client.submit(lambda: "torch" in sys.modules).result()


def main() -> None:
    with tempfile.TemporaryDirectory() as state, moorage.local(state, workers=1) as client:
        cold, device = first_result(state)
        give_up_at = time.monotonic() + 120
        while not has_template(state):
            assert time.monotonic() < give_up_at, "no template has imported PyTorch"
            time.sleep(0.5)
        times = [first_result(state)[0] for _ in range(9)]
        start = time.perf_counter()
        assert list(client.options(fresh=True).map(abs, range(50))) == list(range(50))
        fresh = (time.perf_counter() - start) / 50
        print(f"{client.workers()[0].model}, computing on {device}")
    warm = statistics.median(times)
    print(f"the first client: {cold:.2f} s")
    print(f"later ones: {warm:.2f} s ({min(times):.2f} to {max(times):.2f}), {warm / cold:.2f} x")
    print(f"a no-op job with fresh=True: {fresh * 1000:.0f} ms")
    if warm > TARGET_SECONDS:
        sys.exit(f"missed: {TARGET_SECONDS} s")


if __name__ == "__main__":
    main()
