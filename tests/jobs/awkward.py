"""Ordinary programs that notice what is around them. Each prints only what must not change."""

import os
import sys


def interpreter():
    import gc
    import signal
    import threading
    import warnings

    print(sys.path, sys.flags, sys.argv, sys.gettrace(), sys.getprofile(), sys.getswitchinterval())
    print(gc.isenabled(), gc.get_threshold(), sys.getrecursionlimit(), warnings.filters)
    print([signal.getsignal(n) for n in (signal.SIGINT, signal.SIGALRM, signal.SIGPROF)])
    print(sys.excepthook is sys.__excepthook__, threading.active_count())
    try:
        import no_such_module  # noqa: F401
    except ImportError as error:
        print(repr(error), error.__traceback__.tb_next)


def finalizers():
    import sqlite3
    import threading
    import time

    import tailcause

    threads = set()

    class Cycle:
        def __init__(self):
            self.me, self.database = self, sqlite3.connect(":memory:")

        def __del__(self):
            threads.add(threading.get_ident() == threading.main_thread().ident)
            self.database.close()  # which only its own thread may do

    for step in range(120):
        with tailcause.span("step"):
            for _ in range(15):
                Cycle()
            time.sleep(0.25 if step == 100 else 0.002)
    print(threads, len(os.listdir("/proc/self/task")))


def alarms():
    import signal

    import tailcause

    def ring(*_):
        raise TimeoutError

    signal.signal(signal.SIGALRM, ring)
    for _ in range(200):  # one that is swallowed would never end its loop
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.001)
            while True:
                with tailcause.span("spin"):
                    pass
        except TimeoutError:
            pass


def children():
    import multiprocessing
    import subprocess
    import warnings

    warnings.simplefilter("error")
    with multiprocessing.get_context("fork").Pool(2) as pool:
        print(pool.map(abs, [-1, -2]))
    print(subprocess.run([sys.executable, "-c", "exit(3)"]).returncode, flush=True)
    if not os.fork():  # as a daemon starts
        os.closerange(3, 256)
        files = [open(os.devnull) for _ in range(9)]  # noqa: SIM115
        if not os.fork():
            os._exit(len({os.fstat(file.fileno()).st_ino for file in files}))
        os._exit(os.waitstatus_to_exitcode(os.wait()[1]))
    print(os.wait()[1])
    try:
        os.wait()
    except ChildProcessError:
        print("no other child")
    warnings.resetwarnings()


def pickles():
    import hashlib
    import pickle

    import cloudpickle

    import tailcause

    @tailcause.span("work")
    def work(x):
        return x + 1

    print(work(1), pickle.loads(cloudpickle.dumps(work))(2))
    print(hashlib.sha256(cloudpickle.dumps(lambda: os.getcwd())).hexdigest())


def ending():
    import atexit
    import threading
    import warnings

    atexit.register(print, "at exit")
    threading.Timer(0.05, print, ["a late thread"]).start()
    warnings.warn("from the caller", stacklevel=2)
    try:
        {}["key"]
    except KeyError as error:
        raise ValueError("uncaught") from error


def pytorch():
    import hashlib
    import inspect
    import io
    import logging
    import subprocess

    import cloudpickle
    import torch

    class Halving(torch.optim.Optimizer):
        def step(self, closure=None):
            for weights in self.param_groups[0]["params"]:
                weights.detach().div_(2)

    logging.disable()  # PyTorch's lines have times in them
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    optimizers = torch.optim.Adam(model.parameters()), Halving(model.parameters(), {"lr": 1})
    schedules = [torch.optim.lr_scheduler.StepLR(one, 2) for one in optimizers]
    for batch in torch.utils.data.DataLoader(torch.rand(24, 4), 2, shuffle=True):
        model(batch).sum().backward()
        for one in (*optimizers, *schedules):
            one.step()
    torch.save([model, optimizers[0]], saved := io.BytesIO())
    print(model.weight, torch.rand(1), hashlib.sha256(saved.getvalue()).hexdigest())
    print(inspect.signature(torch.save), inspect.signature(Halving.step), flush=True)

    def backend(graph, _):
        print([node.name for node in graph.graph.nodes], flush=True)
        return graph

    def traced(x):
        optimizers[1].step()
        return x + 1

    torch.compile(traced, backend=backend)(torch.ones(1))
    torch.compile(optimizers[1].step, backend=backend)()

    def scripted(x: torch.Tensor):
        torch.autograd.backward([x.sum()])
        torch.save(x, "scripted.pt")

    torch.jit.script(scripted)(x := torch.ones(2, requires_grad=True))
    try:
        torch.autograd.backward(x.grad)
    except RuntimeError as error:
        print(x.grad, error, flush=True)
    load = "import pickle, sys; x = pickle.load(sys.stdin.buffer); x.step(); print(x.param_groups)"
    subprocess.run([sys.executable, "-E", "-c", load], input=cloudpickle.dumps(optimizers[1]))


for name in sys.argv[1:]:
    globals()[name]()
