"""A client of the analyzer's REST API."""

import http.client
import json
import re
import ssl
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path
from typing import Any

from ._errors import BadInput
from ._secrets import check_pair, load_identity, read_certificates, read_token

_TIMEOUT_S = 10.0
_MOST_ITEMS = 10_000
_LONGEST_REFUSAL_BYTES = 512
_CURES = {
    401: "--token-file",
    403: "--client-cert and --token-file",
    404: "--url, and that the analyzer is no older than this command",
}


class Api:
    def __init__(
        self, url: str, token_file: Path | None, ca: Path | None, certificate: Path | None, key: Path | None
    ) -> None:
        url, _, route = url.partition("#")  # of the status page, whose address may have been pasted
        self.url = (url if "://" in url else f"{'https' if ca or certificate else 'http'}://{url}").rstrip("/")
        if not self.url.startswith(("http://", "https://")):
            raise BadInput(f"{url!r} is not an HTTP address. Give --url as http://HOST:PORT.")
        self._token = read_token(token_file) if token_file else _token_in(route)
        check_pair(certificate, key, "--client")
        context = None
        if ca or certificate:
            if self.url.startswith("http://"):
                raise BadInput(
                    f"--tls-ca and --client-cert are for TLS, and {self.url} has none. Give --url as https://HOST:PORT."
                )
            context = ssl.create_default_context(cadata=b"".join(read_certificates(ca)) if ca else None)
            # As gRPC does: the CA may be an intermediate, and need not pass Python 3.13's strict checks.
            context.verify_flags = ssl.VERIFY_X509_PARTIAL_CHAIN
            if certificate and key:
                load_identity(context, certificate, key)
        # Clusters set http_proxy for the way out, and the analyzer is inside.
        self._opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
        )

    def items(self, kind: str, most: int = _MOST_ITEMS, **filters: str) -> list[dict[str, Any]]:
        items: list[dict[str, Any]] = []
        query = {**filters, "limit": str(min(most, 1000))}
        while True:
            page = self.get(kind, kind, query)
            items += page[kind]
            if not page.get("next") or not page[kind] or len(items) >= most:
                return items
            query["cursor"] = page["next"]

    def attempts(self, job: str) -> list[dict[str, Any]]:
        """Newest first."""
        if not (attempts := self.items("jobs", job=job)):
            raise BadInput(f"the analyzer at {self.url} knows no job {job!r}. `ccld status` lists those that it knows.")
        return attempts

    def get(self, route: str, kind: str, query: dict[str, str]) -> dict[str, Any]:
        """`kind` is a list that the answer must have."""
        try:
            request = urllib.request.Request(f"{self.url}/v1/{route}?{urllib.parse.urlencode(query, errors='replace')}")
            if self._token:
                request.add_unredirected_header("Authorization", f"Bearer {self._token}")
            with self._opener.open(request, timeout=_TIMEOUT_S) as response:
                page = json.load(response)
            if not isinstance(page, dict) or not isinstance(page.get(kind), list):
                raise ValueError(f"its answer has no {kind}")
            return page
        except urllib.error.HTTPError as error:
            if error.code == 403 and (why := _detail(error)):
                raise BadInput(f"{self.url} answered 403 {error.reason}. {why}") from error
            cure = _CURES.get(error.code, "--url, and the analyzer's log")
            raise BadInput(f"{self.url} answered {error.code} {error.reason}. Check {cure}.") from error
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise BadInput(
                self._explain(error.reason if isinstance(error, urllib.error.URLError) else error)
            ) from error

    def _explain(self, failure: BaseException | str) -> str:
        if isinstance(failure, ssl.SSLCertVerificationError):
            return f"{self.url} is not trusted ({failure.verify_message}). Check --tls-ca, and the name in --url."
        if isinstance(failure, ssl.SSLError | ConnectionResetError | BrokenPipeError):
            if self.url.startswith("http://"):
                return f"{self.url} hung up. If it uses TLS, give --url as https://HOST:PORT, with --tls-ca."
            return f"{self.url} hung up. Check that it uses TLS, and that --client-cert is from its --reader-ca."
        cure = "Start `ccld analyzer`, or give its --http address as --url."
        return f"no analyzer answers at {self.url} ({failure}). {cure}"


def _detail(error: urllib.error.HTTPError) -> str:
    """Reads the analyzer's own reason for a refusal. Returns "" if there is none, as in a proxy's answer."""
    try:
        detail = str(json.loads(error.read(_LONGEST_REFUSAL_BYTES))["detail"])
    except (OSError, ValueError, LookupError, TypeError, http.client.HTTPException):
        return ""
    return detail if detail.isprintable() else ""


def _token_in(route: str) -> str | None:
    """As the status page takes it, from `token=TOKEN` or `/hosts?token=TOKEN`. A plus is no space there."""
    found = re.search(r"(?:^|[?&])token=([^&]+)", route)
    token = urllib.parse.unquote(found[1]) if found else None
    if token and not (token.isascii() and token.isprintable()):
        raise BadInput("the token in --url is not printable ASCII. Copy the address again, or give --token-file.")
    return token
