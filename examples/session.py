"""Gradient descent in a session, through a killed worker and a drain."""

import os
import signal

import numpy as np

import moorage


class Descent:
    """Fits y = x @ w. Its arrays stay on the device from call to call."""

    def __init__(self, x, y):
        xp = moorage.context().xp
        self.x, self.y = xp.asarray(x), xp.asarray(y)
        self.w = xp.zeros(x.shape[1])

    def step(self, rate):
        error = self.x @ self.w - self.y
        self.w -= rate * self.x.T @ error / len(error)
        return float((error**2).mean())

    def weights(self):
        return self.w


def train(session, steps):
    losses = [session.call("step", 0.05) for _ in range(steps)]
    print(f"loss {losses[-1].result():.2e} on {session.info().worker}")


random = np.random.default_rng(0)
x, truth = random.normal(size=(2000, 8)), random.normal(size=8)

with (
    moorage.local(workers=2) as client,
    client.options(name="fit").session(Descent, x, x @ truth) as session,
):
    train(session, 100)

    [home] = [worker for worker in client.workers() if session.id in worker.jobs]
    os.kill(home.pid, signal.SIGKILL)
    train(session, 100)

    client.drain(session.info().worker)
    train(session, 100)

    assert np.allclose(session.call("weights").result(), truth, atol=1e-4)
    print(session.explain())
