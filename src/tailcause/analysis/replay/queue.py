"""A server as two stations. A request waits for a slot: a worker, a thread or a pool's connection.
With that, it spends time that costs the others nothing, and then shares the cores with them."""

import heapq
from collections import deque
from math import inf
from typing import NamedTuple

import numpy as np

from tailcause.model import thresholds as T
from tailcause.model.tables import Floats, Ints


class Arrivals(NamedTuple):
    """In order. With `clients`, each sends its next request `pause_ns` after its last reply."""

    t_ns: Floats
    clients: int
    pause_ns: Floats

    @staticmethod
    def of(start_ns: Floats, end_ns: Floats) -> "Arrivals":
        """A load test with a fixed number of clients keeps nearly all of them in flight."""
        end_ns = np.sort(end_ns)
        in_flight = np.arange(len(start_ns)) + 1 - np.searchsorted(end_ns, start_ns, "right")
        clients = max(int(in_flight.max()), 1)
        if np.mean(in_flight > T.DOMINANT_SHARE * clients) < 1 - T.MINOR_SHARE:
            return Arrivals(start_ns, 0, start_ns[:0])
        return Arrivals(start_ns, clients, (start_ns[clients:] - end_ns[:-clients]).clip(0))


def count_at(start_ns: Floats, end_ns: Floats, t_ns: Floats) -> Ints:
    """How many of the intervals hold each instant."""
    begun, ended = (np.searchsorted(np.sort(x), t_ns, "right") for x in (start_ns, end_ns))
    return np.asarray(begun - ended)


def slots_of(start_ns: Floats, taken_ns: Floats, end_ns: Floats) -> int:
    """How many were served at once while others had to wait."""
    edges_ns = np.unique(np.r_[start_ns, taken_ns, end_ns])
    served = count_at(taken_ns, end_ns, edges_ns[:-1])
    waited_ns = np.diff(edges_ns) * (count_at(start_ns, taken_ns, edges_ns[:-1]) > 0) * (served > 0)
    if waited_ns.sum() <= T.NOISE_SHARE * (np.diff(edges_ns) @ (served > 0)):
        return max(int(served.max(initial=0)), 1)
    by_count_ns = np.bincount(served, waited_ns).cumsum()
    return int(np.searchsorted(by_count_ns, T.DOMINANT_SHARE * by_count_ns[-1]))


def slot_free_ns(start_ns: Floats, taken_ns: Floats, end_ns: Floats, slots: int) -> Floats:
    """From when each could have been taken. What it waited after that was not for a slot."""
    order = np.argsort(taken_ns, kind="stable")
    found, free_ns = np.empty(len(order)), [-inf] * slots
    found[order] = [heapq.heapreplace(free_ns, t_ns) for t_ns in end_ns[order].tolist()]
    return np.asarray(found.clip(start_ns, taken_ns))


def served(
    came: Arrivals, alone_ns: Floats, shared_ns: Floats, slots: float, cores: float
) -> Floats:
    """Each request's time, from its arrival to its reply."""
    count, alone, shared = len(alone_ns), alone_ns.tolist(), shared_ns.tolist()
    pauses, start_ns, end_ns = came.pause_ns.tolist(), came.t_ns.tolist(), [0.0] * count
    sent = min(came.clients or count, count)
    due = [(start_ns[row], row, True) for row in range(sent)]  # to arrive, or to need a core
    line, on_cores = deque[int](), list[tuple[float, int]]()
    now_ns = work_ns = 0.0  # the second is what a request on the cores all along would have done
    taken = 0
    while due or on_cores:
        pace = min(cores / len(on_cores), 1) if on_cores else 1
        done_ns = now_ns + (on_cores[0][0] - work_ns) / pace if on_cores else inf
        if due and due[0][0] < done_ns:
            t_ns, row, is_new = heapq.heappop(due)
            now_ns, work_ns = t_ns, work_ns + (t_ns - now_ns) * pace
            if is_new:
                line.append(row)
            else:
                heapq.heappush(on_cores, (work_ns + shared[row], row))
        else:
            work_ns, row = heapq.heappop(on_cores)
            now_ns = end_ns[row] = done_ns
            taken -= 1
            if sent < count:
                start_ns[sent] = now_ns + pauses[sent - came.clients]
                heapq.heappush(due, (start_ns[sent], sent, True))
                sent += 1
        if line and taken < slots:
            row, taken = line.popleft(), taken + 1
            heapq.heappush(due, (now_ns + alone[row], row, False))
    return np.asarray(np.subtract(end_ns, start_ns))
