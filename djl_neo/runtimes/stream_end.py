"""A way around DJL Serving's misreading of the end of a stream in plain mode.

The worker ends a stream with a mark of five bytes. If one of the server's reads stops inside that mark, the server
takes it for the start of a new reply, and no request is answered again. A read can stop there only if earlier bytes
have filled its buffer, so the mark is held back until those have been read.
"""

import fcntl
import socket
import termios
import time
from contextlib import suppress

PAUSE_SECONDS = 0.001


def wait_until_read(connection: socket.socket) -> None:
    """Returns once the other end of a Unix socket has read all that was sent, or has closed."""
    with suppress(OSError):  # a system that cannot tell is left with the pause below
        while any(fcntl.ioctl(connection, termios.TIOCOUTQ, bytes(4))):
            time.sleep(PAUSE_SECONDS)
    time.sleep(PAUSE_SECONDS)  # the read that took the last byte may still be looking for more
