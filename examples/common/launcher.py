"""Starts the processes of a job on this machine, and stops them all if one fails."""

import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence


def launch(command: Sequence[str], processes: int) -> None:
    """Runs a job's processes until all have finished, or exits with a message if one fails.

    Args:
        command: The command of each process. `--coordinator` and `--process-id` are added to it.
        processes: How many processes to start.
    """
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        coordinator = f"127.0.0.1:{probe.getsockname()[1]}"
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("error: the launcher was told to stop."))
    children: list[subprocess.Popen[bytes]] = []
    try:
        for number in range(processes):
            children.append(
                subprocess.Popen(
                    [*command, "--coordinator", coordinator, "--process-id", str(number)]
                )
            )
            print(f"process {number} has pid {children[-1].pid}", flush=True)
        while True:
            codes = [child.poll() for child in children]
            if failed := [(code, number) for number, code in enumerate(codes) if code]:
                # A killed process has a negative code, and is the likely cause of the other failures.
                code, number = min(failed)
                how = (
                    f"was killed by {signal.Signals(-code).name}"
                    if code < 0
                    else f"exited with status {code}"
                )
                sys.exit(
                    f"error: process {number} {how}, so the others were stopped. "
                    "Run the same command again to resume from the last complete checkpoint."
                )
            if None not in codes:
                return
            time.sleep(0.05)
    finally:
        for child in children:
            child.kill()  # A process that waits for a dead peer ignores SIGTERM.
            child.wait()
