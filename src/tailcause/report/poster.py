"""Posts updates as JSON."""

import re
import urllib.request
from collections.abc import Callable, Mapping
from urllib.parse import unquote

import urllib3

from tailcause._http import host_of, split_login
from tailcause.model.updates import Update

_TIMEOUT_S, _MOST_REPLY_BYTES = 5, 4096
_REJECTED = re.compile(rb'"rejectedLogRecords":\s*"?[1-9]')  # OTLP says so with status 200
_RETRY = urllib3.Retry(
    total=2,
    backoff_factor=2.5,
    allowed_methods=None,
    status_forcelist=(408, 429, 500, 502, 503, 504),
    respect_retry_after_header=False,  # a receiver could ask for hours
    raise_on_status=False,
)


def poster(
    url: str,
    encode: Callable[[Update], str],
    what: str,
    say: Callable[[str], object],
    given: Mapping[str, str] | None = None,
) -> Callable[[Update], None]:
    """What it gives waits for the receiver, and raises if that did not take the update.

    Of the URL only the host is ever shown, as the login, the path and the query may be secrets.
    """
    host, said = host_of(url), ""
    url, login = split_login(url)
    headers = urllib3.HTTPHeaderDict({**login, "Content-Type": "application/json"})
    headers.update(given or {})
    proxy = urllib.request.getproxies().get(url.partition(":")[0].lower())
    pool = urllib3.PoolManager()
    if proxy and not urllib.request.proxy_bypass(host):
        proxy = proxy if "://" in proxy else f"http://{proxy}"
        proxy_login = urllib3.util.parse_url(proxy).auth
        for_proxy = urllib3.make_headers(proxy_basic_auth=proxy_login and unquote(proxy_login))
        pool = urllib3.ProxyManager(proxy, proxy_headers=for_proxy)

    def send(body: bytes) -> str:
        """Returns what went wrong, if anything did."""
        try:
            with pool.request(
                "POST",
                url,
                body=body,
                headers=headers,
                retries=_RETRY,
                redirect=not given,  # a header may be a secret, and is for this receiver alone
                timeout=_TIMEOUT_S,
                preload_content=False,
            ) as reply:
                if reply.status >= 300:
                    return f"it answered {reply.status}"
                is_json = "json" in reply.headers.get("Content-Type", "")
                is_rejected = is_json and _REJECTED.search(reply.read(_MOST_REPLY_BYTES))
                return "it rejected the record" if is_rejected else ""
        except urllib3.exceptions.HTTPError as error:  # whose own words hold the path
            return f"no answer: {type(getattr(error, 'reason', error)).__name__}"

    def post(update: Update) -> None:
        nonlocal said
        problem = send(encode(update).encode())
        if problem != said and problem:
            say(f"{host} is not accepting {what} ({problem}); check the URL and its credentials.")
        elif problem != said:
            say(f"{host} is accepting {what} again.")
        said = problem
        if problem:
            raise OSError(problem)

    return post
