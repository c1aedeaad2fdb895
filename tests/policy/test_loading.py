import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fumehood import Policy, PolicyError
from fumehood.policy.base import plain
from fumehood.policy.grants import grants
from fumehood.policy.units import Duration, Size


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ('allow = [""]', "names no host"),
        ('allow = [","]', "not one host"),
        ('allow = ["a.test, b.test"]', "its own entry"),
        ('allow = ["https://a.test"]', 'write "a.test"'),
        ('allow = ["a.test/x"]', 'write "a.test"'),
        ('allow = ["api.*.a.test"]', 'write "*.a.test"'),
        ('allow = [".a.test"]', 'write "*.a.test"'),
        ('allow = ["a.test:0"]', "not a port"),
        ('allow = ["*.1.2.3.4"]', "can never match"),
        ('allow = "a.test"', "a list in [brackets]"),
        ('alow = ["a.test"]', 'did you mean "allow"'),
        ('memory = "1GiB"', "belongs under [limits]"),
        ('allow = ["localhost:3000"]', "--host-port 3000"),
        ('allow = ["0x7f.1:3000"]', "--host-port 3000"),
        ('allow = ["2852039166"]', "never reached"),
        ('tunnel = ["10.0.0.5:22"]', 'internal = ["10.0.0.5"]'),
        ('tunnel = ["db.test"]', "needs a port"),
        ('internal = ["*"]', "whole network"),
        ('presets = ["pyhton"]', '"python", "node"'),
        ('resolve = { "a.test" = "169.254.169.254" }', "never reached"),
        ('resolve = { "a.test" = "b.test" }', "not an IP address"),
        ("host_ports = [70000]", "65535"),
    ],
)
def test_a_bad_rule_is_refused_with_its_place_and_the_right_spelling(line, said):
    with pytest.raises(PolicyError) as error:
        Policy.parse(f"# a comment\n[network]\n{line}\n", source="p.toml")
    assert str(error.value).startswith("p.toml, line 3: network.")
    assert said in str(error.value)


def test_every_good_spelling_loads():
    policy = Policy.parse(
        """
        isolation = "process"
        [workspace]
        show = ["fixtures/big.db"]
        mounts = [{ source = "../docs", target = "/reference" }]
        [limits]
        memory = "2 GiB"
        cpus = 2
        timeout = 90
        command = { timeout = "1.5m" }
        [network]
        allow = ["*.A.Test.", "bücher.test", "[2606:4700::1]:8443", "*"]
        tunnel = ["10.0.0.5:22"]
        internal = ["10.0.0.5"]
        [record]
        keep = { runs = 5, age = "30d", size = "5GB" }
        """
    )
    assert policy.network.allow == ("*.a.test", "xn--bcher-kva.test", "[2606:4700::1]:8443", "*")
    assert (policy.limits.memory, policy.limits.timeout, policy.limits.command.timeout) == (2 << 30, 90, 90)
    assert Policy(**plain(policy.sections)).network == policy.network


@pytest.mark.parametrize("saved", [b"\xef\xbb\xbf%s", b"%s\r\n\r\n", b"\n\n  %s  "])
def test_a_file_as_editors_save_it_reads_the_same(tmp_path, saved):
    (tmp_path / "p.toml").write_bytes(saved % b'[network]\r\nallow = ["a.test"]')
    assert Policy.load(tmp_path / "p.toml").network.allow == ("a.test",)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        ("[network]".encode("utf-16"), "save it as UTF-8"),
        ("[network]\nallow = [\u201ca.test\u201d]".encode(), "curly quotes"),
        (b"a = " + b"[" * 5000, "nested too deeply"),
        (b"#" * (2 << 20), "over the limit"),
        (b'[limits]\nmemory = "lots"', "not a size"),
        (b"[limits]\nmemory = 512", "too little"),
        (b"[limits]\ntimeout = 0", "not a duration"),
        (b"[limits]\ntimeout = true", "not a duration"),
        (b'[workspace]\nmounts = [{ source = "a", target = "/proc/x" }]', "the sandbox's own"),
        (b'[workspace]\nmounts = [{ source = "a" }]', "needs `target`"),
        (b'[network]\nisolation = "vm"', "belongs at the top"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_names_the_cause(tmp_path, content, said):
    (tmp_path / "p.toml").write_bytes(content)
    with pytest.raises(PolicyError, match=said):
        Policy.load(tmp_path / "p.toml")


def test_flags_add_to_lists_and_replace_values():
    policy = Policy(network={"allow": ["a.test"]}, limits={"memory": "1GiB", "cpus": 1})
    wider = policy.widened({"network": {"allow": ["b.test"]}, "limits": {"memory": "2GiB"}})
    assert (wider.network.allow, wider.limits.memory, wider.limits.cpus) == (("a.test", "b.test"), 2 << 30, 1)
    assert policy.network.allow == ("a.test",)


def test_grants_name_all_that_differs_from_the_default():
    assert grants(Policy()) == []
    policy = Policy(network={"write": ["a.test"]}, record={"content": False}, env={"A": "\x1b[2J"})
    assert grants(policy) == [
        "read from and write to a.test",
        "set A=\\x1b[2J",
        "set record.content to False",
    ]


KEYS = st.sampled_from(
    [
        "network",
        "limits",
        "workspace",
        "record",
        "env",
        "allow",
        "resolve",
        "memory",
        "mounts",
        "keep",
        "command",
        "x",
    ]
)
VALUES = st.recursive(
    st.booleans() | st.integers() | st.floats() | st.text(max_size=12),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(KEYS | st.text(max_size=4), inner, max_size=3)
    ),
)


@given(st.dictionaries(KEYS, VALUES, max_size=2))
def test_any_document_loads_or_raises_a_policy_error(document):
    with contextlib.suppress(PolicyError):
        assert isinstance(grants(Policy(**document)), list)


@given(st.integers(1, 1023), st.sampled_from(["B", "KiB", "MiB", "GiB"]), st.sampled_from("smhd"))
def test_units_read_back_what_they_print(number, size, time):
    assert Size.parse(str(Size.parse(f"{number}{size}"))) == Size.parse(f"{number} {size.lower()}")
    assert Duration.parse(str(Duration.parse(f"{number}{time}"))) == Duration.parse(f"{number} {time}")
