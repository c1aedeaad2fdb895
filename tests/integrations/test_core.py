"""What the frameworks' suites showed the SDK to need, tested where the frameworks are not installed."""

import errno

import pytest
from support.shell import ok

from fumehood import FileError


def test_file_errors_are_the_built_in_kinds_too(box):
    box.files.write("locked", "x", mode=0)
    for kind, call in (
        (PermissionError, lambda: box.files.read("locked")),
        (PermissionError, lambda: box.files.write("locked", "y")),
        (PermissionError, lambda: box.files.write("/usr/new", "y")),
        (IsADirectoryError, lambda: box.files.read("/etc")),
    ):
        with pytest.raises(kind) as raised:
            call()
        assert isinstance(raised.value, FileError)
    ok(box, "chmod 600 locked")
    assert box.files.read("locked") == b"x"


def test_a_file_in_a_folder_s_place_is_named_as_the_cause(box):
    box.files.write("a/b", "x")
    with pytest.raises(FileError, match="Not a directory"):
        box.files.write("a/b/c", "x")


def test_a_read_can_be_limited(box):
    box.files.write("five", "12345")
    assert box.files.read("five", most=5) == b"12345"
    with pytest.raises(FileError) as raised:
        box.files.read("five", most=4)
    assert raised.value.errno == errno.EFBIG


def test_a_program_that_could_not_start_is_told_from_one_that_says_so(box):
    results = [box.exec(command) for command in (["/etc/passwd"], "exit 126", ["absent"])]
    assert [(each.exit_code, each.errno) for each in results] == [
        (126, errno.EACCES),
        (126, None),
        (127, errno.ENOENT),
    ]
    assert "command not found" in box.spawn(["absent"], merge_stderr=True).wait().stdout


def test_python_is_there_by_that_name(box):
    assert ok(box, "python -c 'import sys; print(sys.version_info[0])'") == "3\n"
