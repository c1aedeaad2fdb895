"""Makes certificates, with every extension that strict clients such as Python demand."""

import base64
import hashlib
import os
import warnings
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
    load_pem_private_key,
    pkcs12,
)
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fumehood.policy import hosts
from fumehood.record.home import write_whole

_ROOT_DAYS = 30 * 365
_SERVER_DAYS = 390  # browsers refuse more than 398


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _draft(subject: x509.Name, key: ec.EllipticCurvePrivateKey, *, root: bool) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    usage = x509.KeyUsage(
        digital_signature=True,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=root,
        crl_sign=root,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=2))
        .not_valid_after(now + timedelta(days=_ROOT_DAYS if root else _SERVER_DAYS))
        .add_extension(x509.BasicConstraints(ca=root, path_length=0 if root else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def create_authority(folder: Path) -> None:
    root_key, server_key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    name = _name(f"fumehood gateway {os.urandom(4).hex()}")
    root = _draft(name, root_key, root=True).issuer_name(name).sign(root_key, hashes.SHA256())
    write_whole(folder / "root.pem", root.public_bytes(Encoding.PEM))
    for file, key in (("root.key", root_key), ("server.key", server_key)):
        write_whole(folder / file, key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    public = server_key.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
    write_whole(folder / "server.spki", base64.b64encode(hashlib.sha256(public).digest()))


def _key(path: Path) -> ec.EllipticCurvePrivateKey:
    key = load_pem_private_key(path.read_bytes(), None)
    assert isinstance(key, ec.EllipticCurvePrivateKey)
    return key


def issue(folder: Path, root: bytes, host: str) -> bytes:
    root_key = _key(folder / "root.key")
    # A connection to loopback does not show which of its names the client has used.
    spellings = dict.fromkeys([host, "localhost", "127.0.0.1", "::1"] if hosts.is_localhost(host) else [host])
    names = [
        x509.IPAddress(ip_address(each)) if hosts.is_address(each) else x509.DNSName(each)
        for each in spellings
    ]
    return (
        _draft(_name(host[-64:]), _key(folder / "server.key"), root=False)
        .issuer_name(x509.load_pem_x509_certificate(root).subject)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(root_key.public_key()), critical=False
        )
        .sign(root_key, hashes.SHA256())
        .public_bytes(Encoding.PEM)
    )


def java_truststore(roots: list[bytes]) -> bytes:
    # Not `catch_warnings`, with which two sandboxes that start at once would undo each other's filters.
    warnings.filterwarnings("ignore", module=__name__)
    entries = []
    for number, pem in enumerate(roots):
        try:
            certificate = x509.load_pem_x509_certificate(pem)
        except ValueError:
            continue  # a few old public roots break today's rules, such as the one on serial numbers
        entries.append(pkcs12.PKCS12Certificate(certificate, b"root%d" % number))
    return pkcs12.serialize_java_truststore(entries, NoEncryption())
