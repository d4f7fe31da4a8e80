"""Keeps a library that listens on every interface to one address.

Mooncake binds its ports to the wildcard address, and `MC_TCP_BIND_ADDRESS` changes only the one
that it advertises. Its peers can read and write registered memory without any key. A socket cannot
be bound twice, so each listener gets a packet filter that drops what is sent to any other address.
"""

import ctypes
import ipaddress
import logging
import os
import socket
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

log = logging.getLogger(__name__)

# Classic BPF, from Linux's filter.h. It needs no privileges.
_SO_ATTACH_FILTER = 26
_LOAD_WORD = 0x20
_LOAD_BYTE = 0x30
_AND = 0x54
_JUMP_IF_EQUAL = 0x15
_RETURN = 0x06
_IP_HEADER = 0xFFF00000  # offsets from this one count from the start of the IP header
_DESTINATION = 16  # in an IPv4 header

_one_at_a_time = threading.Lock()  # so that each listener is put down to the right caller


@contextmanager
def listening_only_at(host: str) -> Iterator[None]:
    """Listeners that are opened inside it, on a wildcard address, answer only at that host."""
    with _one_at_a_time:
        before = {inode for inode, _ in _wildcard_listeners()}
        yield
        try:
            address = socket.gethostbyname(host)
            with socket.socket() as probe:  # behind NAT, packets arrive for another address
                probe.bind((address, 0))
            for inode, listener in _wildcard_listeners():
                if inode not in before:
                    _drop_all_but(listener, address)
        except OSError as error:
            log.warning("Mooncake answers on every interface, and not only at %s: %s", host, error)


def _wildcard_listeners() -> Iterator[tuple[int, socket.socket]]:
    """This process's, by inode. Each is a duplicate that is valid until the next is taken."""
    for link in Path("/proc/self/fd").glob("*"):
        with suppress(OSError):  # another thread has closed it
            if not str(link.readlink()).startswith("socket:"):
                continue
            with socket.fromfd(int(link.name), socket.AF_INET6, socket.SOCK_STREAM) as each:
                is_listener = each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                if is_listener and each.getsockname()[:1] in (("0.0.0.0",), ("::",)):
                    yield os.fstat(each.fileno()).st_ino, each


def _drop_all_but(listener: socket.socket, address: str) -> None:
    program = [  # an opcode, how far to jump if true and if false, and an operand
        (_LOAD_BYTE, 0, 0, _IP_HEADER),
        (_AND, 0, 0, 0xF0),
        (_JUMP_IF_EQUAL, 0, 3, 0x40),  # version 4
        (_LOAD_WORD, 0, 0, _IP_HEADER + _DESTINATION),
        (_JUMP_IF_EQUAL, 0, 1, int(ipaddress.IPv4Address(address))),
        (_RETURN, 0, 0, 0xFFFFFFFF),  # keep the whole packet
        (_RETURN, 0, 0, 0),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    described = struct.pack("HP", len(program), ctypes.addressof(code))
    listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, described)
