"""The file server's answers and its saved table, with no guest."""

import errno
import io
import os
import socket
import struct
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fumehood.isolation.vm import files
from fumehood.isolation.vm.ninep import HEADER, LARGEST_MESSAGE, Handle, Share

OPEN, WALK, READ, WRITE, RENAME, UNLINK, ATTACH, LIST, CLOSE = 12, 110, 116, 118, 74, 76, 104, 40, 120
_SMALL_SERVER = """
import os, sys
from fumehood.isolation.vm import files
os.dup2(0, 3)
files._MOST_MEMORY = 64 << 20
files.main()
"""


def text(value):
    return struct.pack("<H", len(value)) + value


def ask(share, kind, layout, *numbers, rest=b""):
    reply = share.answer(kind, 1, struct.pack(layout, *numbers) + rest)
    if reply[4] != kind + 1:
        raise OSError(int.from_bytes(reply[7:], "little"), "refused")
    return reply[7:]


def opened(share, number, name, flags=os.O_RDWR):
    ask(share, WALK, "<IIH", 0, number, 1, rest=text(name))
    ask(share, OPEN, "<II", number, flags)


def read(share, number):
    return ask(share, READ, "<IQI", number, 0, 100)[4:]


def share_of(folder, *, cached=False):
    share = Share(cached=cached)
    share.handles[0] = Handle(os.fsencode(folder))
    return share


def saved(share):
    files.save([share], table := io.BytesIO())
    return io.BytesIO(table.getvalue())


@given(st.integers(0, 255).filter(lambda kind: kind != 104), st.binary(max_size=80))
def test_any_request_on_no_handle_gets_a_well_formed_answer(kind, body):
    reply = Share(cached=False).answer(kind, 9, body)
    assert HEADER.unpack_from(reply) in ((len(reply), 7, 9), (len(reply), kind + 1, 9))


@pytest.mark.parametrize("name", [b"..", b".", b"a/b"])
def test_a_step_is_one_name(tmp_path, name):
    (tmp_path / "a/b").mkdir(parents=True)
    share = share_of(tmp_path)
    assert ask(share, WALK, "<IIH", 0, 1, 2, rest=text(b"a") + text(b"b"))
    with pytest.raises(OSError) as refusal:
        ask(share, WALK, "<IIH", 0, 2, 1, rest=text(name))
    assert refusal.value.errno == errno.EINVAL


def test_a_reply_fits_the_size_that_was_agreed(tmp_path):
    (tmp_path / "a").write_bytes(bytes(2 * LARGEST_MESSAGE))
    opened(share := share_of(tmp_path), 1, b"a")
    assert HEADER.size + len(ask(share, READ, "<IQI", 1, 0, 1 << 31)) == LARGEST_MESSAGE


def test_open_files_are_taken_up_after_a_rename_and_a_removal(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_SPARE_FOLDER", os.fsencode(tmp_path))
    for name in ("moved", "removed"):
        (tmp_path / name).write_text(name)
    share, other = share_of(tmp_path), Share(cached=False)
    opened(share, 1, b"moved")
    opened(share, 2, b"removed", os.O_WRONLY)
    opened(share, 3, b"removed")
    ask(share, RENAME, "<I", 0, rest=text(b"moved") + struct.pack("<I", 0) + text(b"new"))
    ask(share, UNLINK, "<I", 0, rest=text(b"removed") + bytes(4))
    assert files.take_up([other], saved(share)) == files.DONE
    ask(other, WRITE, "<IQI", 2, 0, 2, rest=b"RE")
    assert (read(other, 1), read(other, 3), read(share, 3)) == (b"moved", b"REmoved", b"removed")
    # On the disk, where it is measured, since the fork can make it grow.
    assert os.readlink(f"/proc/self/fd/{other.handles[2].fd}").startswith(f"{tmp_path}/")
    assert os.listdir(tmp_path) == ["new"]


def test_the_saved_table_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_MOST_SAVED", 10_000)
    share = share_of(tmp_path)
    assert saved(share)
    for number in range(1, 1000):
        ask(share, WALK, "<IIH", 0, number, 0)
    with pytest.raises(OSError, match="close them"):
        saved(share)


@pytest.mark.parametrize("damage", [b'{"share": 0, "num', b"[]", b'{"share": 7, "number": 0, "path": ""}'])
def test_a_damaged_table_is_refused(tmp_path, damage):
    (table := tmp_path / "table").write_bytes(whole := saved(share_of(tmp_path)).read())
    assert files.Server().obey(files.LOAD, [os.open(table, os.O_RDONLY)]) == files.DONE
    table.write_bytes(whole + damage)
    with pytest.raises(OSError, match="damaged"):
        files.Server().obey(files.LOAD, [os.open(table, os.O_RDONLY)])


class Served:
    def __init__(self, port):
        self._port = port

    def answer(self, kind, tag, body):
        self._port.sendall(HEADER.pack(HEADER.size + len(body), kind, tag) + body)
        head = self._port.recv(HEADER.size, socket.MSG_WAITALL)
        return head + self._port.recv(HEADER.unpack(head)[0] - HEADER.size, socket.MSG_WAITALL)


def test_listings_cannot_fill_the_hosts_memory(tmp_path):
    for number in range(1000):
        (tmp_path / f"{number:0250}").touch()
    door, far_door = socket.socketpair(type=socket.SOCK_SEQPACKET)
    ports = [*socket.socketpair(), *socket.socketpair()]
    with subprocess.Popen([sys.executable, "-c", _SMALL_SERVER], stdin=far_door), door, far_door:
        socket.send_fds(door, [files.SERVE], [ports[1].fileno(), ports[3].fileno()])
        ports[1].close()
        share, names = Served(ports[0]), os.fsencode(tmp_path).split(b"/")[1:]
        ask(share, ATTACH, "<I", 0)
        ask(share, WALK, "<IIH", 0, 0, len(names), rest=b"".join(map(text, names)))

        def list_anew(number):
            ask(share, WALK, "<IIH", 0, number, 0)
            return ask(share, LIST, "<IQI", number, 0, 100)

        with pytest.raises(OSError) as refusal:
            all(map(list_anew, range(1, 600)))
        assert refusal.value.errno == errno.ENOMEM
        for number in range(1, 10):
            ask(share, CLOSE, "<I", number)
        assert list_anew(1)
    for port in ports:
        port.close()


def test_a_huge_deleted_file_is_not_saved(tmp_path):
    (tmp_path / "sparse").touch()
    os.truncate(tmp_path / "sparse", 1 << 30)
    opened(share := share_of(tmp_path), 1, b"sparse")
    assert saved(share)
    ask(share, UNLINK, "<I", 0, rest=text(b"sparse") + bytes(4))
    with pytest.raises(OSError, match="close them"):
        saved(share)


def test_a_program_that_has_changed_on_the_host_is_noticed(tmp_path):
    (program := tmp_path / "program").write_text("one")
    share = share_of(tmp_path, cached=True)
    ask(share, WALK, "<IIH", 0, 1, 1, rest=text(b"program"))
    only_cached = saved(share)
    opened(share, 2, b"program", os.O_RDONLY)
    assert files.take_up([Share(cached=True)], saved(share)) == files.DONE
    in_use = saved(share)
    program.write_text("another")
    assert files.take_up([Share(cached=True)], only_cached) == files.STALE
    with pytest.raises(OSError, match="has changed on the host"):
        files.take_up([Share(cached=True)], in_use)
