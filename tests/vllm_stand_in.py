"""An engine with the structure of vLLM's, which tests install as `vllm.v1.engine.core`.

Its device works on one batch after another, a millisecond a token, beside the engine's thread.
"""

import os
import time
from collections import deque
from importlib.metadata import EntryPoint
from types import SimpleNamespace

from vllm.v1.outputs import AsyncModelRunnerOutput

plugins_loaded = False


def load_general_plugins():
    global plugins_loaded
    allowed = os.environ.get("VLLM_PLUGINS", "tailcause").split(",")
    if not plugins_loaded and "tailcause" in allowed and (entry := os.environ.get("ENTRY_POINT")):
        EntryPoint("tailcause", entry, "vllm.general_plugins").load()()
    plugins_loaded = True


class Scheduler:
    def __init__(self):
        self.plan = deque()  # tokens, and how many requests must make room for them

    def has_requests(self):
        return bool(self.plan)

    def schedule(self, throttle_prefills):
        tokens, preempted = self.plan.popleft()
        for _ in range(preempted):
            self._preempt_request("request", 0.0)
        return SimpleNamespace(total_num_scheduled_tokens=tokens)

    def _preempt_request(self, request, timestamp, drop_stale_output=False):
        pass

    def reset_prefix_cache(self):
        self._preempt_request("request", 0.0, drop_stale_output=True)

    def update_from_output(self, scheduler_output, model_output):
        return {0: scheduler_output.total_num_scheduled_tokens}


class AsyncOutput(AsyncModelRunnerOutput):
    def __init__(self, done_at):
        self.done_at = done_at

    def get_output(self):
        time.sleep(max(self.done_at - time.monotonic(), 0))


class EngineCore:
    is_interrupted_once = False

    def __init__(self, is_async):
        load_general_plugins()
        self.scheduler, self.free_at = Scheduler(), 0
        self.batch_queue = deque() if is_async else None
        self.step_fn = self.step_with_batch_queue if is_async else self.step

    def _submit(self):
        batch = self.scheduler.schedule(False)
        if (tokens := batch.total_num_scheduled_tokens) < 0:
            raise ValueError("the device failed")
        self.free_at = max(self.free_at, time.monotonic()) + tokens / 1000
        return self.free_at, batch

    def _collect(self, done_at, batch):
        if batch.total_num_scheduled_tokens:
            AsyncOutput(done_at).get_output()
        return self.scheduler.update_from_output(batch, None)

    def _handle_inputs_while_waiting(self, done_at):
        until = max(done_at, time.monotonic() + 0.001)
        while time.monotonic() < until:
            pass

    def step(self):
        if not self.scheduler.has_requests():
            return {}, False
        done_at, batch = self._submit()
        return self._collect(done_at, batch), batch.total_num_scheduled_tokens > 0

    def step_with_batch_queue(self):
        executed = False
        if self.scheduler.has_requests():
            self.batch_queue.appendleft(self._submit())
            executed = self.batch_queue[0][1].total_num_scheduled_tokens > 0
            if len(self.batch_queue) < 2 and (executed or self.scheduler.has_requests()):
                return None, executed
        elif not self.batch_queue:
            return None, False
        elif (
            self.is_interrupted_once
        ):  # by a new request, while it waits under pipeline parallelism
            self.is_interrupted_once = False
            self._handle_inputs_while_waiting(self.batch_queue[-1][0])
            return None, False
        return self._collect(*self.batch_queue.pop()), executed


class EngineCoreProc(EngineCore):
    def run_busy_loop(self, plan):
        self.scheduler.plan.extend(plan)
        outputs = []
        while self.scheduler.has_requests() or self.batch_queue:
            outputs += (self.step_fn()[0] or {}).values()
        return outputs
