"""launch.py RANKS PORT SCRIPT...: starts ranks on loopback and, as torchrun does, ends the rest when one fails."""

import os
import signal
import subprocess
import sys
import time

count, port, *script = sys.argv[1:]
shared = {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
ranks = [
    subprocess.Popen([sys.executable, *script], env=os.environ | shared | {"RANK": str(n), "LOCAL_RANK": str(n)})
    for n in range(int(count))
]
signal.signal(signal.SIGTERM, lambda *_: [rank.terminate() for rank in ranks])
while None in (statuses := [rank.poll() for rank in ranks]) and not any(statuses):
    time.sleep(0.05)
time.sleep(0.5 if None in statuses else 0)
for rank in ranks:
    rank.terminate()
sys.exit(int(any([rank.wait() for rank in ranks])))
