"""Threads whose stacks are known. It runs until its input ends, on any Python from 3.8."""

import asyncio
import multiprocessing
import sys
import threading
import time

import tailcause

NEVER = []


def café():
    time.sleep(60)  # line: café


def spin():
    while not NEVER: pass  # line: spin  # noqa: E701  # fmt: skip


def first_leaf():
    return sum(range(20))


def second_leaf():
    return sum(range(20))


def numbers():
    while True:
        yield second_leaf()


def churn():
    source = numbers()
    while True:
        first_leaf()  # line: first_leaf
        next(source)  # line: numbers


async def look_up():
    await asyncio.sleep(60)  # line: look_up


async def request():
    with tailcause.span("request", size=3):
        await look_up()  # line: request


def in_span(function):
    with tailcause.span("request", size=3):
        function()


def start(name, target, *args):
    threading.Thread(target=target, args=args, name=name, daemon=True).start()


if __name__ == "__main__":
    in_span(int)
    multiprocessing.get_context("fork").Process(target=café, daemon=True).start()
    start("sleeper", in_span, café)
    start("spinner", in_span, spin)
    start("churner", in_span, churn)
    start("loop", in_span, lambda: asyncio.run(request()))
    start("bystander", café)
    print(flush=True)
    sys.stdin.read()
