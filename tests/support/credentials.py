"""Tokens and certificates for an analyzer, its agents and its readers."""

import datetime
import ipaddress

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from ccld.services.security import Guard, access_for

AGENTS, READERS = "agents-0123456789abcdef", "readers-0123456789abcdef"
TOKENS = {"agent_token_file": "agent.token", "reader_token_file": "reader.token"}
TLS = {"tls_cert": "analyzer.crt", "tls_key": "analyzer.key"}
MUTUAL = TLS | {"agent_ca": "agents.crt", "reader_ca": "readers.crt"}


def certify(folder, name, issuer=None):
    """A CA if it has no issuer."""
    key, subject = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string(f"CN={name}")
    signer, signer_name = issuer or (key, subject)
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(signer_name, subject, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.BasicConstraints(issuer is None, None), critical=True)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), critical=False)
        .sign(signer, hashes.SHA256())
    )
    (folder / f"{name}.crt").write_bytes(certificate.public_bytes(serialization.Encoding.PEM))
    for suffix, lock in ("key", serialization.NoEncryption()), ("locked", serialization.BestAvailableEncryption(b"x")):
        pem = key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, lock)
        (folder / f"{name}.{suffix}").write_bytes(pem)
    return key, subject


def write_all(folder):
    for name, ca in (("analyzer", "ca"), ("agent", "agents"), ("reader", "readers")):
        certify(folder, name, certify(folder, ca))
    (folder / "agent.token").write_text(AGENTS + "\n")
    (folder / "reader.token").write_text(READERS + "\n")
    (folder / "empty").write_text("\n")
    (folder / "cut.crt").write_text((folder / "ca.crt").read_text() + (folder / "agents.crt").read_text()[:200])
    return folder


def access(files, options, grpc="127.0.0.1:0", http="127.0.0.1:0", insecure=False):
    paths = dict.fromkeys(Guard._fields) | {k: files / v for k, v in options.items()}
    return access_for(Guard(**paths | {"insecure": insecure}), grpc, http)
