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


def build(rig: Rig) -> Hosts:
    tools = {
        name: shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin")
        for name in ("ip", "tc")
    }
    if not all(tools.values()):
        raise Unavailable("`ip` and `tc` are missing; install iproute2")
    pids = {
        name: rig.start([sys.executable, "-ISc", _HOLD], name="a test host", network="new")
        .await_ready()
        .pid
        for name in ("job", "peer", "other", "switch")
    }
    paths = {name: f"/proc/{pid}/ns/net" for name, pid in pids.items()}

    def run(host: str, tool: str, *lines: str) -> None:
        batch = rig.scratch / "batch"
        batch.write_text("\n".join(lines) + "\n")
        process = rig.start([str(tools[tool]), "-batch", str(batch)], network=paths[host])
        if process.popen.wait():
            raise Unavailable(f"`{tool}` could not set up the test network: {process.last_error()}")

    def up(link: str, address: str) -> list[str]:
        return [f"addr add {address}/24 dev {link}", f"link set {link} {_MTU} up", "link set lo up"]

    run("switch", "ip", "link add bridge0 type bridge", "link set bridge0 up")
    for host, address in (("job", JOB), ("peer", PEER), ("other", OTHER)):
        pair = f"link add to-{host} type veth peer name eth0 netns {pids[host]}"
        run("switch", "ip", pair, f"link set to-{host} {_MTU} master bridge0 up")
        run(host, "ip", *up("eth0", address))
    run(
        "other",
        "ip",
        f"link add eth1 type veth peer name eth1 netns {pids['peer']}",
        *up("eth1", "10.77.1.3"),
    )
    run("peer", "ip", *up("eth1", PEER_BY_SIDE_LINK))
    for host, link in (("switch", "to-peer"), ("peer", "eth0"), ("other", "eth1")):
        run(host, "tc", f"qdisc add dev {link} {_SHAPE}")
    return Hosts(paths["job"], paths["peer"], paths["other"])
