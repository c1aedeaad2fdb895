"""The files that every sandbox starts with: a curated /etc, the guest's code, certificates and filters.

They are built once and cached by their inputs, so that a start costs two mounts in place of forty.
"""

import contextlib
import hashlib
import os
import re
import stat
import sys
import time
from pathlib import Path

from fumehood.isolation.backend import HOME, OWN_FILES, USER
from fumehood.isolation.process.keeper import INSIDE_ID
from fumehood.record.home import building, remove_tree
from fumehood.wire.frames import GATEWAY_ADDRESS

# What programs need in order to run, and nothing that names a registry, a host or an account.
_FROM_ETC = re.compile(
    r"alternatives|ld\.so\.(cache|conf|conf\.d)|localtime|timezone|os-release|debian_version|lsb-release|fonts"
    r"|mime\.types|magic|services|protocols|terminfo|inputrc|locale\.alias|shells|crypto-policies|groff|gdb"
    r"|java(-\d+-openjdk)?|python3(\.\d+)?|perl|php|ImageMagick-\d|texmf|libreoffice|ghostscript|papersize|vim"
)
_ALSO = (
    "ssl/openssl.cnf",
    "pki/tls/openssl.cnf",
    "maven/m2.conf",
    "maven/logging",
    "R/ldpaths",
    "R/Renviron",
)
_SYSTEM_ROOTS = ("ssl/certs/ca-certificates.crt", "pki/tls/certs/ca-bundle.crt", "ssl/cert.pem")
_PACKAGE = Path(__file__).parents[2]
_UNUSED_SECONDS = 90 * 86400

BUNDLE = f"/etc/{_SYSTEM_ROOTS[0]}"
JAVA_ROOTS = "/etc/ssl/certs/java/cacerts"
HOSTNAME = "fumehood"
# Each of these replaces a client's own roots, so the bundle has the system's as well as ours.
_BUNDLE_VARIABLES = """SSL_CERT_FILE REQUESTS_CA_BUNDLE CURL_CA_BUNDLE PIP_CERT GIT_SSL_CAINFO CARGO_HTTP_CAINFO
    AWS_CA_BUNDLE GRPC_DEFAULT_SSL_ROOTS_FILE_PATH DENO_CERT"""
CERTIFICATE_ENVIRONMENT = dict.fromkeys(_BUNDLE_VARIABLES.split(), BUNDLE) | {
    "NODE_EXTRA_CA_CERTS": f"{OWN_FILES}/gateway.pem"
}

_PROMPT = r"""[ -z "$PS1" ] || [ -z "$BASH" ] || PS1='(fumehood) \w \$ '""" + "\n"
_WRITTEN = {
    "passwd": f"root:x:0:0::/:/bin/false\n{USER}:x:{INSIDE_ID}:{INSIDE_ID}::{HOME}:/bin/bash\n"
    "nobody:x:65534:65534::/:/bin/false\n",
    "group": f"root:x:0:\n{USER}:x:{INSIDE_ID}:\nnogroup:x:65534:\n",
    "hostname": f"{HOSTNAME}\n",
    "hosts": f"127.0.0.1 localhost {HOSTNAME}\n::1 localhost\n",
    "resolv.conf": f"nameserver {GATEWAY_ADDRESS}\n",
    "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\nservices: files\nprotocols: files\n",
    "profile": _PROMPT,  # the distribution's would reset PATH in every login shell
    "bash.bashrc": _PROMPT,
}


def _sources() -> list[str]:
    names = [*filter(_FROM_ETC.fullmatch, sorted(os.listdir("/etc"))), *_ALSO]
    return [f"/etc/{name}" for name in names]


def _guest_code() -> list[str]:
    folders = [f"{_PACKAGE}/{package}" for package in ("guest", "wire")]
    return [
        f"{folder}/{name}" for folder in folders for name in sorted(os.listdir(folder)) if name[-3:] == ".py"
    ]


def _stamp(path: str) -> tuple[int, int]:
    try:
        info = os.lstat(path)
    except OSError:
        return 0, 0
    return info.st_mtime_ns, info.st_size


def image_for(home: Path, root_certificate: bytes) -> Path:
    recipes = [__file__, f"{os.path.dirname(__file__)}/seccomp.py"]
    inputs = [*_sources(), *_guest_code(), *recipes, *(f"/etc/{name}" for name in _SYSTEM_ROOTS)]
    key = hashlib.sha256(repr((sys.version, root_certificate, [_stamp(path) for path in inputs])).encode())
    image = home / "images" / key.hexdigest()[:16]
    try:
        os.utime(image)
    except FileNotFoundError:
        with building(image) as folder:
            _build(folder, root_certificate)
        for other in image.parent.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if other.stat().st_mtime < time.time() - _UNUSED_SECONDS:
                    remove_tree(other)
    return image


def _put(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def _copy_public(source: Path, target: Path) -> None:
    """Only what every user of the host can read."""
    mode = source.lstat().st_mode
    if stat.S_ISLNK(mode):
        target.parent.mkdir(parents=True, exist_ok=True)
        target.symlink_to(source.readlink())
    elif stat.S_ISDIR(mode) and mode & stat.S_IXOTH:
        for child in source.iterdir():
            _copy_public(child, target / child.name)
    elif stat.S_ISREG(mode) and mode & stat.S_IROTH:
        _put(target, source.read_bytes())


def install(folder: Path, inside: str, code: dict[Path, bytes]) -> None:
    """Write and compile modules, for a folder that is mounted at `inside`."""
    import py_compile

    for name, source_code in code.items():
        _put(path := folder / name, source_code)
        cached = path.parent / "__pycache__" / f"{path.stem}.{sys.implementation.cache_tag}.pyc"
        unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
        py_compile.compile(
            str(path), str(cached), f"{inside}/{name}", doraise=True, optimize=0, invalidation_mode=unchecked
        )


def _build(folder: Path, root_certificate: bytes) -> None:
    from fumehood.isolation.process import seccomp

    for profile in seccomp.PROFILES:
        seccomp.write_filter(profile, folder / f"{profile}.bpf")
    etc, own = folder / "etc", folder / "own"
    for source in filter(os.path.lexists, _sources()):
        _copy_public(Path(source), folder / source.lstrip("/"))
    for name, text in _WRITTEN.items():
        _put(etc / name, text.encode())
    (etc / "mtab").symlink_to("/proc/self/mounts")
    _add_roots(folder, root_certificate)
    for profile in seccomp.PROFILES:  # for a tier whose guest loads its own
        _put(own / f"filters/{profile}.bpf", (folder / f"{profile}.bpf").read_bytes())
    seccomp.write_gvisor_filter(own / "filters/gvisor.bpf")
    _put(own / "gateway.pem", root_certificate)
    code = {Path("fumehood/__init__.py"): b""}
    code |= {Path(path).relative_to(_PACKAGE.parent): Path(path).read_bytes() for path in _guest_code()}
    code[Path("python/fumehood_tools.py")] = code.pop(Path("fumehood/guest/fumehood_tools.py"))
    install(own, OWN_FILES, code)
    (own / "bin").mkdir()
    (own / "bin/python").symlink_to("/usr/bin/python3")  # models type `python`, which Debian lacks
    (folder / "empty").mkdir()
    (folder / "blank").touch()
    for path in folder.rglob("*"):  # whatever the owner's umask
        if not path.is_symlink():
            path.chmod(0o755 if path.is_dir() else 0o644)


def _add_roots(folder: Path, root_certificate: bytes) -> None:
    from fumehood.gateway.certificates import java_truststore
    from fumehood.gateway.upstream import CERTIFICATE

    system = next(
        (path.read_bytes() for name in _SYSTEM_ROOTS if (path := Path("/etc", name)).is_file()), b""
    )
    roots = re.findall(CERTIFICATE, root_certificate + system)
    _put(folder / BUNDLE.lstrip("/"), b"\n".join(roots) + b"\n")
    _put(folder / JAVA_ROOTS.lstrip("/"), java_truststore(roots))
    for name in _SYSTEM_ROOTS[1:]:
        (folder / "etc" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "etc" / name).symlink_to(BUNDLE)
