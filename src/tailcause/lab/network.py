"""Test hosts in network namespaces. Each has no name, and goes when its last process does.

job ------+
          +-- switch ==(shaped)== peer
other ----+                        ||
  ==============(shaped)=============
"""

import shutil
import sys
from dataclasses import dataclass

from tailcause.lab.rig import Rig, Unavailable

JOB, PEER, OTHER = "10.77.0.1", "10.77.0.2", "10.77.0.3"
PEER_BY_SIDE_LINK = "10.77.1.2"
# Large packets keep a flood from also taking the CPU that the peer runs on.
_MTU = "mtu 9000"
_SHAPE = "root tbf rate 400mbit burst 128kb latency 40ms"
_HOLD = "import signal; print(flush=True); signal.pause()"


@dataclass(frozen=True)
class Hosts:
    job: str
    peer: str
    other: str


class _Bridged:
    """Hosts, each with its eth0 on the bridge of one more that is called "switch"."""

    def __init__(self, rig: Rig, addresses: dict[str, str]) -> None:
        self._rig = rig
        self._tools = {
            name: shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin")
            for name in ("ip", "tc")
        }
        if not all(self._tools.values()):
            raise Unavailable("`ip` and `tc` are missing; install iproute2")
        hold = [sys.executable, "-ISc", _HOLD]
        self.pids = {
            name: rig.start(hold, name="a test host", network="new").await_ready().pid
            for name in (*addresses, "switch")
        }
        self.paths = {name: f"/proc/{pid}/ns/net" for name, pid in self.pids.items()}
        self.run("switch", "ip", "link add bridge0 type bridge", "link set bridge0 up")
        for host, address in addresses.items():
            pair = f"link add to-{host} type veth peer name eth0 netns {self.pids[host]}"
            self.run("switch", "ip", pair, f"link set to-{host} {_MTU} master bridge0 up")
            self.run(host, "ip", *_up("eth0", address))

    def run(self, host: str, tool: str, *lines: str) -> None:
        batch = self._rig.scratch / "batch"
        batch.write_text("\n".join(lines) + "\n")
        command = [str(self._tools[tool]), "-batch", str(batch)]
        process = self._rig.start(command, network=self.paths[host])
        if process.popen.wait():
            raise Unavailable(f"`{tool}` could not set up the test network: {process.last_error()}")

    def shape(self, host: str, link: str) -> None:
        self.run(host, "tc", f"qdisc add dev {link} {_SHAPE}")


def _up(link: str, address: str) -> list[str]:
    return [f"addr add {address}/24 dev {link}", f"link set {link} {_MTU} up", "link set lo up"]


def build(rig: Rig) -> Hosts:
    net = _Bridged(rig, {"job": JOB, "peer": PEER, "other": OTHER})
    pair = f"link add eth1 type veth peer name eth1 netns {net.pids['peer']}"
    net.run("other", "ip", pair, *_up("eth1", "10.77.1.3"))
    net.run("peer", "ip", *_up("eth1", PEER_BY_SIDE_LINK))
    for host, link in (("switch", "to-peer"), ("peer", "eth0"), ("other", "eth1")):
        net.shape(host, link)
    return Hosts(net.paths["job"], net.paths["peer"], net.paths["other"])


def star_address(number: int) -> str:
    return f"10.77.2.{number + 1}"


def star(rig: Rig, count: int) -> list[str]:
    """Equal hosts on one switch, each with a shaped uplink."""
    addresses = {f"node{number}": star_address(number) for number in range(count)}
    net = _Bridged(rig, addresses)
    for host in addresses:
        net.shape(host, "eth0")
    return [net.paths[host] for host in addresses]
