"""A client of the analyzer's REST API."""

import contextlib
import re
import ssl
import urllib.parse
from pathlib import Path
from typing import Any

import httpx

from ..errors import BadInput
from ..settings.secrets import check_pair, load_identity, read_certificates, read_token

_TIMEOUT_S = 10.0
_MAX_ITEMS = 10_000
_MAX_REFUSAL_BYTES = 512
_WHAT_TO_CHECK = {
    401: "--token-file",
    403: "--client-cert and --token-file",
    404: "--url, and that the analyzer is not older than this command",
}


class Api:
    def __init__(
        self, url: str, token_file: Path | None, ca: Path | None, certificate: Path | None, key: Path | None
    ) -> None:
        url, _, fragment = url.partition("#")  # the user may have pasted the status page's address
        self.url = (url if "://" in url else f"{'https' if ca or certificate else 'http'}://{url}").rstrip("/")
        if not self.url.startswith(("http://", "https://")):
            raise BadInput(f"{url!r} is not an HTTP address. Give --url as http://HOST:PORT.")
        self._token = read_token(token_file) if token_file else _token_in(fragment)
        check_pair(certificate, key, "--client")
        if (ca or certificate) and self.url.startswith("http://"):
            raise BadInput(
                f"--tls-ca and --client-cert need TLS, but {self.url} has none. Give --url as https://HOST:PORT."
            )
        self._tls = ssl.create_default_context(cadata=b"".join(read_certificates(ca)) if ca else None)
        if ca or certificate:
            # Match gRPC: the CA may be an intermediate, and need not pass Python 3.13's strict checks.
            self._tls.verify_flags = ssl.VERIFY_X509_PARTIAL_CHAIN
        if certificate and key:
            load_identity(self._tls, certificate, key)

    def items(self, kind: str, max_items: int = _MAX_ITEMS, **filters: str) -> list[dict[str, Any]]:
        """Fetch the jobs, diagnoses or hosts that match the filters, page by page, until `max_items` is reached."""
        items: list[dict[str, Any]] = []
        query = {**filters, "limit": str(min(max_items, 1000))}
        while True:
            page = self.get(kind, kind, query)
            items += page[kind]
            if not page.get("next") or not page[kind] or len(items) >= max_items:
                return items
            query["cursor"] = page["next"]

    def attempts(self, job: str) -> list[dict[str, Any]]:
        """Fetch all attempts of a job, newest first. Raise BadInput if the analyzer does not know the job."""
        if not (attempts := self.items("jobs", job=job)):
            raise BadInput(f"the analyzer at {self.url} knows no job {job!r}. `ccld status` lists its jobs.")
        return attempts

    def get(self, path: str, kind: str, query: dict[str, str]) -> dict[str, Any]:
        """Fetch a JSON object from /v1/`path`. Raise BadInput if that fails, or the object has no list named `kind`."""
        try:
            response = self._request(f"{self.url}/v1/{path}?{urllib.parse.urlencode(query, errors='replace')}")
            if not response.is_success:
                status = f"{response.status_code} {response.reason_phrase}"
                raise BadInput(f"{self.url} answered {status}. {_advice(response)}")
            page = response.json()
            if not isinstance(page, dict) or not isinstance(page.get(kind), list):
                raise ValueError(f"the response has no {kind}")
            return page
        except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
            raise BadInput(self._explain(error)) from error

    def _request(self, url: str) -> httpx.Response:
        with httpx.Client(
            verify=self._tls,
            trust_env=False,  # clusters set http_proxy to reach the internet, but the analyzer is inside the cluster
            timeout=_TIMEOUT_S,
            follow_redirects=True,
            # A redirect copies the request's headers. Remove the token first, so that only --url ever receives it.
            event_hooks={"response": [lambda response: response.request.headers.pop("Authorization", None)]},
        ) as client:
            return client.get(url, headers={"Authorization": f"Bearer {self._token}"} if self._token else {})

    def _explain(self, error: Exception) -> str:
        """Return the cause of a failed request, and its likely fix."""
        cause: BaseException = error
        while not isinstance(cause, OSError) and (earlier := cause.__cause__ or cause.__context__):
            cause = earlier
        if isinstance(cause, ssl.SSLCertVerificationError):
            return f"{self.url} is not trusted ({cause.verify_message}). Check --tls-ca, and the name in --url."
        if isinstance(cause, ssl.SSLError | ConnectionResetError | BrokenPipeError) or "disconnected" in str(error):
            closed = f"{self.url} closed the connection."
            if self.url.startswith("http://"):
                return f"{closed} If it uses TLS, give --url as https://HOST:PORT, with --tls-ca."
            return f"{closed} Check that it uses TLS, and that its --reader-ca signed --client-cert."
        fix = "Start `ccld analyzer`, or give its --http address as --url."
        return f"no analyzer answers at {self.url} ({error}). {fix}"


def _advice(response: httpx.Response) -> str:
    """Return what to do about an HTTP error. For a 403, that is the analyzer's own explanation, if there is one."""
    if response.status_code == 403 and len(response.content) <= _MAX_REFUSAL_BYTES:
        with contextlib.suppress(ValueError, LookupError, TypeError):  # a proxy's refusal has another format
            if (detail := str(response.json()["detail"])) and detail.isprintable():
                return detail
    return f"Check {_WHAT_TO_CHECK.get(response.status_code, '--url, and the log of the analyzer')}."


def _token_in(fragment: str) -> str | None:
    """Return the token in a fragment such as `/hosts?token=TOKEN`. As on the status page, "+" is not a space."""
    found = re.search(r"(?:^|[?&])token=([^&]+)", fragment)
    token = urllib.parse.unquote(found[1]).strip() if found else None
    if token and not (token.isascii() and token.isprintable()):
        raise BadInput("the token in --url is not printable ASCII. Copy the address again, or give --token-file.")
    return token
