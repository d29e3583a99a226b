"""A program for a new network namespace: runs a command, and reports what it did on the network.

Usage: watched.py COMMAND... Prints JSON: the exit status, the addresses that were listened on, the
requests that reached a mock proxy, and how many packets were meant for anywhere but loopback.
"""

import fcntl
import json
import os
import socket
import socketserver
import struct
import subprocess
import sys
import threading
import time
from pathlib import Path

SIOCSIFFLAGS, IFF_UP, LISTENING = 0x8914, 1, "0A"
requests = []


class Proxy(socketserver.StreamRequestHandler):
    def handle(self):
        requests.append(self.rfile.readline().decode().strip())
        self.wfile.write(b"HTTP/1.1 502 Bad Gateway\r\nContent-Length: 0\r\n\r\n")


def listeners():
    for table, family in (("tcp", socket.AF_INET), ("tcp6", socket.AF_INET6)):
        path = Path("/proc/net", table)
        for row in map(str.split, path.read_text().splitlines()[1:] if path.exists() else ()):
            if row[3] == LISTENING:
                packed = bytes.fromhex(row[1].split(":")[0])
                words = (packed[start : start + 4][::-1] for start in range(0, len(packed), 4))
                yield socket.inet_ntop(family, b"".join(words))


def unroutable():
    names, counts = map(str.split, Path("/proc/net/snmp").read_text().splitlines()[:2])
    return int(counts[names.index("OutNoRoutes")])


def main():
    assert [name for _, name in socket.if_nameindex()].count("eth0") == 0
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    proxy = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Proxy)
    threading.Thread(target=proxy.serve_forever, daemon=True).start()
    address = f"http://127.0.0.1:{proxy.server_address[1]}"
    env = {key: value for key, value in os.environ.items() if "proxy" not in key.lower()}
    env |= dict.fromkeys(("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"), address)
    child, seen, most = subprocess.Popen(sys.argv[1:], env=env, stdout=sys.stderr), set(), 0
    while child.poll() is None:
        now = list(listeners())
        seen, most = seen | set(now), max(most, len(now))
        time.sleep(0.1)
    report = {"status": child.returncode, "addresses": sorted(seen), "most_listeners": most}
    print(json.dumps(report | {"requests": requests, "unroutable": unroutable()}))


if __name__ == "__main__":
    main()
