"""neighbour.py NAME ON_S OFF_S: computes in bursts or, as "profiler", stops the job in them."""

import os
import signal
import sys
import time
from pathlib import Path

name, on_s, off_s = sys.argv[1], float(sys.argv[2]), float(sys.argv[3])
Path("/proc/self/comm").write_text(name)
pid_file = Path(os.environ["PID_FILE"])
while not (pid_file.exists() and pid_file.read_text()):
    time.sleep(0.05)
job = os.pidfd_open(int(pid_file.read_text()))
while True:
    time.sleep(off_s)
    end = time.monotonic() + on_s
    if name == "profiler":
        signal.pidfd_send_signal(job, signal.SIGSTOP)
        time.sleep(on_s)
        signal.pidfd_send_signal(job, signal.SIGCONT)
    while time.monotonic() < end:
        pass
