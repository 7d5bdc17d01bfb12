"""A link with a round trip of 50 ms, for a namespace whose kernel may have no netem.

A packet for 192.0.2.2 comes back after 25 ms with its two addresses swapped, which keeps its
checksums right. So that address is this host itself, seen from afar through real TCP.
"""

import collections
import fcntl
import os
import select
import struct
import subprocess
import time

TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x0001, 0x1000
ONE_WAY = 0.025

device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH", b"far", IFF_TUN | IFF_NO_PI))
subprocess.run("ip address add 192.0.2.1/24 dev far".split(), check=True)
subprocess.run("ip link set dev far up txqueuelen 20000".split(), check=True)
print("ready", flush=True)

queue = collections.deque()
while True:
    wait = max(queue[0][0] - time.monotonic(), 0) if queue else None
    if select.select([device], [], [], wait)[0]:
        packet = os.read(device, 65536)
        if packet[0] >> 4 == 4:
            swapped = packet[:12] + packet[16:20] + packet[12:16] + packet[20:]
            queue.append((time.monotonic() + ONE_WAY, swapped))
    while queue and queue[0][0] <= time.monotonic():
        os.write(device, queue.popleft()[1])
