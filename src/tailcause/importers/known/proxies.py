"""Access logs. A client's own mistake, such as a 404, is no failure of the service."""

from dataclasses import replace

import numpy as np

from tailcause.importers import cells
from tailcause.importers.layout import HTTP_FAILURE, Layout
from tailcause.importers.sheet import Sheet

_LOCAL_TIME = r"\d\d/[A-Za-z]{3}/\d{4}:\d\d:\d\d:\d\d(?: [-+]\d{4})?"
_DATE = rf"(?:{_LOCAL_TIME}|\d{{4}}-\d\d-\d\dT[\d:.]{{8,18}}(?:Z|[-+][\d:]{{4,5}})?)"
_REQUEST = r'"(?=(?P<request>[A-Z]+ [^" ?]*)|)[^"]*"'
_WORD = r'(?:"[^"]*"|[^" ][^ ]*)'
_SECONDS = r"\d{1,5}\.\d{3}"  # nginx prints every duration so
COMMON_LOG = rf'\[(?P<time>{_DATE})\](?: {_WORD}){{0,4}}? +{_REQUEST} "?(?P<status>\d{{3}}|-)"?'
_NGINX_ID = r" (?P<request_id>[0-9a-f]{32})\s*$"


def _longer_time(sheet: Sheet) -> Sheet:
    """Of two times with no names, the whole request's is the longer."""
    times = (cells.numbers(sheet, name) for name in ("request_time", "next_time"))
    return sheet.with_columns(request_time=np.fmax(*times))


_NGINX = Layout(
    "nginx's access log",
    {
        "end": "msec time_iso8601 time_local timestamp time ts",
        "duration": "request_time",
        "method": "request_method method",
        "path": "request_uri uri path request",
        "status": "status",
        "id": "request_id req_id",
    },
    unit="s",
    other_times="upstream_response_time upstream_header_time upstream_connect_time",
    cuts_seconds=True,
)
_ENVOY = Layout(
    "Envoy's access log",
    {
        "start": "start_time timestamp time",
        "duration": "duration",
        "method": "method",
        "path": "path x_envoy_origin_path request",
        "status": "response_code status",
        "id": "request_id x_request_id",
    },
    unit="ms",
    other_times="upstream_service_time x_envoy_upstream_service_time response_duration",
    failure=rf"{HTTP_FAILURE}|0$",
    skips={"TCP connections": {"method request": cells.MISSING, "response_code": "0$"}},
)
_TRAEFIK = Layout(
    "Traefik's access log",
    {
        "start": "start_utc start_local",
        "duration": "duration",
        "method": "request_method",
        "path": "request_path",
        "status": "downstream_status origin_status",
        "id": "trace_id request_x_request_id",
    },
    "duration start_utc|start_local",
    unit="ns",
    other_times="origin_duration overhead",
)
LAYOUTS = (
    _TRAEFIK,
    replace(  # with its start dropped, `time` is when the line was written
        _TRAEFIK,
        columns={**_TRAEFIK.columns, "end": "time"},
        marks="duration downstream_status|origin_status|router_name|origin_duration|request_addr",
        cuts_seconds=True,
    ),
    replace(
        _ENVOY,
        marks="duration start_time|response_code|response_flags "
        "response_flags|upstream_cluster|upstream_host|upstream_service_time"
        "|x_envoy_upstream_service_time|response_code_details|downstream_remote_address",
    ),
    replace(
        _NGINX,
        marks="request_time remote_addr|body_bytes_sent|upstream_response_time|upstream_addr"
        "|time_local|time_iso8601|http_user_agent|request_uri|msec",
    ),
    replace(
        _ENVOY,
        # Istio puts up to four more fields before the bytes.
        lines=(
            rf"\[(?P<start_time>{_DATE})\] {_REQUEST} (?P<response_code>\d{{1,3}}) [A-Z,-]+"
            rf'(?: {_WORD}){{0,4}}? \d+ \d+ (?P<duration>\d+) (?P<upstream_service_time>\d+|-) "',
            r'"(?P<request_id>[0-9a-f]{8}-[0-9a-f-]{27})"',
        ),
    ),
    replace(
        _TRAEFIK,
        columns={"start": "time", "duration": "duration", "path": "request", "status": "status"},
        marks="",
        lines=(rf'{COMMON_LOG} \S+ ".*" \d+ {_WORD} {_WORD} (?P<duration>\d+)ms',),
        unit="ms",
        cuts_seconds=True,
    ),
    replace(
        _NGINX,
        title="Gin's or Ollama's log",
        columns={**_NGINX.columns, "duration": "latency"},
        lines=(
            r"\[GIN\] (?P<time>\d{4}/\d\d/\d\d - [\d:]{8}) \| *(?P<status>\d{3}) *\| *"
            r'(?P<latency>\d\S*) *\|[^|]*\| *(?P<method>[A-Z]+) +"?(?P<path>[^\s"?]*)',
        ),
        has_other_text=True,
    ),
    Layout(
        "TorchServe's access log",
        {"end": "time", "duration": "duration", "path": "request", "status": "status"},
        lines=(
            r"^(?P<time>\d{4}-\d\d-\d\d[ T][\d:]{8},\d{3}) (?:.*ACCESS_LOG )?- /\S+:\d+ "
            rf"{_REQUEST} (?P<status>\d{{3}}) (?P<duration>\d+)\s*$",
        ),
        unit="ms",
        has_other_text=True,
    ),
    replace(
        _NGINX,
        title="ingress-nginx's access log",
        lines=(
            rf'{COMMON_LOG} \d+ "[^"]*" "[^"]*" \d+ (?P<request_time>{_SECONDS}) \[',
            _NGINX_ID,
        ),
    ),
    replace(
        _NGINX,
        lines=(
            rf"{COMMON_LOG}.*?\b(?:rt|req(?:uest)?_?time)[=:] ?\"?(?P<request_time>{_SECONDS})",
        ),
    ),
    replace(
        _NGINX,
        lines=(
            rf'{COMMON_LOG}(?: +{_WORD})*? +[\["]?(?P<request_time>{_SECONDS})[\]"]?(?![^ ])'
            rf'(?:(?: +{_WORD})*? +[\["]?(?P<next_time>{_SECONDS})[\]"]?(?![^ ]))?',
        ),
        prepare=_longer_time,
        needs="request_time next_time",
    ),
)
