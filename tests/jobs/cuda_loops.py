"""Awkward loops on a GPU, none of which knows of tailcause. A forward pass takes it 10 ms."""

import json
import multiprocessing
import pickle
import sys
import threading
import time
import warnings

import torch
import torch._dynamo  # the first optimizer would import it, in each fork
from torch.utils.data import DataLoader

torch.set_num_threads(1)
CYCLES_PER_MS, STEPS = 1_800_000, 20


class Model(torch.nn.Linear):
    def __init__(self):
        super().__init__(4, 4, device="cuda")
        self.error = None

    def forward(self, x):
        if self.error:
            raise self.error
        torch.cuda._sleep(10 * CYCLES_PER_MS)
        return super().forward(x).mean()


def batches(count=STEPS):
    loader = DataLoader([torch.ones(4)] * count, pin_memory=True)
    return (batch.to("cuda", non_blocking=True) for batch in loader)


def train(model, after_forward=id, after_step=id, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for step, batch in enumerate(batches(), 1):
        after_forward(loss := model(batch))
        loss.backward()
        optimizer.step()
        after_step(step)


def never_synchronised():
    train(Model())


def read_before_backward():
    train(Model(), after_forward=torch.Tensor.item)


def inference():
    model = Model()
    with torch.no_grad():
        for batch in batches():
            model(batch).cpu()


def inference_with_two_models():
    encoder, decoder = Model(), Model()
    with torch.no_grad():
        for batch in batches():
            encoder(batch)
            decoder(batch)


def evaluation_and_checkpoint():
    model = Model()

    def pause(step):
        if step == 8:
            with torch.no_grad():
                for batch in batches(5):
                    model(batch)
        if step == 16:
            torch.save(model.state_dict(), "model.pt")

    train(model, after_step=pause)


def on_a_thread():
    def loop():
        evaluation_and_checkpoint()
        torch.cuda.synchronize()

    (thread := threading.Thread(target=loop)).start()
    thread.join()


def on_a_side_stream():
    model = Model()
    with torch.cuda.stream(torch.cuda.Stream()):
        train(model)


def graph_of_a_step():
    model, static = Model(), torch.ones(1, 4, device="cuda")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(static).backward()
    optimizer.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        model(static).backward()
        optimizer.step()
    for batch in batches(STEPS - 1):
        static.copy_(batch)
        graph.replay()


def compiled_after_some_steps():
    model, graphs = Model(), []
    train(model, optimizer=(optimizer := torch.optim.SGD(model.parameters(), lr=0.1)))

    def backend(graph, inputs):
        graphs.append(len(graph.graph.nodes))
        return graph.forward

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compiled = torch.compile(torch.nn.Linear(4, 1, device="cuda"), backend=backend)
        train(lambda batch: compiled(batch).mean(), optimizer=optimizer)
    return graphs, sorted({str(one.message) for one in caught})


def interrupted_in_forward():
    model = Model()
    try:
        train(model, after_step=lambda step: step == 5 and setattr(model, "error", EOFError))
    except EOFError:
        return b"tailcause" in pickle.dumps(model), len(model._forward_hooks)


def _run(name, results):
    start_ns = time.monotonic_ns()
    result = globals()[name]()
    torch.cuda.synchronize()
    results.put({name: {"result": result, "period_ns": [start_ns, time.monotonic_ns()]}})


if __name__ == "__main__":
    forks, found = multiprocessing.get_context("fork"), {}
    for name in sys.argv[1:]:
        (process := forks.Process(target=_run, args=(name, results := forks.SimpleQueue()))).start()
        process.join()
        assert not process.exitcode
        found.update(results.get())
    print(json.dumps(found))
