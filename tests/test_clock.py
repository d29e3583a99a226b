import signal
import subprocess
import sys
import time

PROGRAM = """
import ctypes, sys, time
from harness import clock
def measured(work):
    ours, wall = clock.now(), time.monotonic()
    work()
    print(time.monotonic() - wall - (clock.now() - ours), flush=True)
measured(lambda: (print(flush=True), sys.stdin.readline()))
measured(lambda: ctypes.PyDLL(None).sleep(3))  # It keeps the interpreter's lock.
"""


def test_the_clock_leaves_out_a_suspension_and_counts_a_wait_in_native_code():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", PROGRAM], text=True, **pipes) as child:
        child.stdout.readline()
        child.send_signal(signal.SIGSTOP)
        time.sleep(3)
        child.send_signal(signal.SIGCONT)
        suspended, asleep = map(float, child.communicate("\n")[0].split())
    assert suspended > 2.5 and asleep < 2
