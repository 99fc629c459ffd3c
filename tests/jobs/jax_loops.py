"""JAX loops. The parent only imports JAX, which does not survive a fork once it has computed."""

import asyncio
import gc
import pickle
import socket
import sys
import threading
import time
import weakref
from functools import partial

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
from parts import PAUSE_S, digest, run


def loss_of(weights, batch):
    return jnp.square(jnp.tanh(batch @ weights)).mean()


@jax.jit
def update(weights, gradient):
    return weights - 0.1 * gradient


@jax.jit
def step(weights, batch):
    loss, gradient = jax.value_and_grad(loss_of)(weights, batch)
    return update(weights, gradient), loss


def batch_of(index, rows=2):
    return np.random.default_rng(index).random((rows, 4), np.float32)


def train(between=lambda index, weights: None, rows=lambda index: 2, step=step):
    weights, losses = jax.jit(lambda: jnp.eye(4))(), []
    for index in range(10):
        time.sleep(0.01)
        weights, loss = step(weights, batch_of(index, rows(index)))
        losses.append(float(jnp.abs(loss)))
        between(index, weights)
    time.sleep(PAUSE_S)
    return digest(losses)


def training():
    return train()


def recompiling():
    return train(rows=lambda index: 2 if index < 6 else 3)


def jitted_anew():
    return train(step=lambda *args: jax.jit(lambda w, x: step(w, x))(*args))


def two_functions():
    gradient_of = jax.jit(jax.value_and_grad(loss_of))

    def both(weights, batch):
        loss, gradient = gradient_of(weights, batch)
        return update(weights, gradient), loss

    return train(step=both)


def with_effects():
    @jax.jit
    def noisy(weights, batch):
        jax.debug.callback(lambda: None)
        return step(weights, batch)

    return train(step=noisy)


def scanned():
    return train(step=jax.jit(lambda w, x: (jax.lax.scan(step, w, x[None])[0], 0.0)))


def mapped():
    each = jax.pmap(step)
    return train(step=lambda w, x: jax.tree.map(lambda y: y[0], each(w[None], x[None])))


def evaluating():
    @jax.jit
    def score(weights):
        # Long on the device, and so over only when its result is read.
        large = jnp.tile(weights, (128, 128))
        return jax.lax.fori_loop(0, 100, lambda _, x: jnp.tanh(x @ large), large).sum()

    return train(lambda index, weights: index in (3, 7) and float(score(weights)))


def running_ahead():
    """Only every tenth loss is read."""
    heavy = jax.jit(step.__wrapped__, donate_argnums=0)
    weights, batch = jnp.eye(512), jnp.ones((1024, 512))
    weights, loss = jax.block_until_ready(heavy(weights, batch))
    for index in range(1, 41):
        weights, loss = heavy(weights, batch)
        if index % 10 == 0:
            float(loss) if index < 40 else jax.block_until_ready(weights)
    return digest(float(loss))


def finding_nans():
    def between(index, weights):
        with jax.debug_nans(index == 4):
            try:
                for divisor in (1.0, 1.0, 0.0):
                    jnp.divide(jnp.zeros(1), divisor)
            except FloatingPointError:
                found.append(index)

    found = []
    return [train(between), found]


def predictions(count, idle_s=0.01):
    found, predict = [], jax.jit(loss_of)
    weights = jax.jit(lambda: jnp.eye(4))()
    for index in range(count):
        time.sleep(idle_s)
        found.append(float(predict(weights, batch_of(index))))
    return digest(found)


def inference():
    return predictions(7)


def server_on_a_socket():
    with socket.create_server(("127.0.0.1", 0)):
        return predictions(4, 0.05)


def server_on_a_thread():
    thread = threading.Thread(target=predictions, args=(4, 0.05))
    thread.start()
    thread.join()


def server_on_an_event_loop():
    async def serve():
        return predictions(4, 0.05)

    return asyncio.run(serve())


def only_jaxs_own():
    key = jax.random.key(0)
    for _ in range(5):
        key, _ = jax.random.split(key)
        jax.grad(jax.jit(loss_of))(jnp.eye(4), jax.random.normal(key, (2, 4)))


def the_jitted_object():
    class Model:
        @partial(jax.jit, static_argnums=0)
        def double(self, x):
            """Doubles."""
            return 2 * x

    model, arguments = Model(), (jnp.eye(4), batch_of(0))
    step(*arguments)
    python_calls, pickled = [], cloudpickle.dumps(step)
    sys.setprofile(lambda frame, event, _: python_calls.append(frame.f_code.co_name))
    step(*arguments)
    sys.setprofile(None)
    return [
        *(repr(type(step)), sorted(vars(step)), step._cache_size(), "cache_miss" in python_calls),
        *(Model.double.__doc__, [float(model.double(2.0)) for _ in range(2)]),
        digest(step.lower(*arguments).as_text()),
        [b"tailcause" in pickled, pickle.loads(pickled)(*arguments)[1].item()],
        str(jax.make_jaxpr(step)(*arguments)),
        jax.vmap(step, (None, 0))(arguments[0], np.stack([arguments[1]] * 2))[1].tolist(),
        "torch" in sys.modules,
    ]


def nothing_is_kept_alive():
    def closure(weights):
        return jax.grad(loss_of)(weights, held)

    held, weights = jnp.ones((2, 4)), jnp.eye(4)
    jitted = jax.jit(closure)
    results = [jitted(weights) for _ in range(3)]
    watched = list(map(weakref.ref, (weights, results[0], results[2], closure)))
    del weights, results, jitted, closure
    jax.clear_caches()
    gc.collect()
    return [each() is None for each in watched]


def with_a_pytorch_loader():
    from torch.utils.data import DataLoader

    weights = jnp.eye(4)
    for batch in DataLoader(list(batch_of(0, 12)), batch_size=2):
        weights, loss = step(weights, batch.numpy())
    return float(loss)


if __name__ == "__main__":
    run(
        *(training, recompiling, jitted_anew, two_functions, with_effects, scanned, mapped),
        *(evaluating, running_ahead, finding_nans, inference, only_jaxs_own),
        *(server_on_a_socket, server_on_a_thread, server_on_an_event_loop),
        *(the_jitted_object, nothing_is_kept_alive, with_a_pytorch_loader),
    )
