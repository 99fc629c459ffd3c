"""Writes one story in the layout of each known tool. The benchmark uses these too."""

import json
from datetime import datetime, timezone
from typing import NamedTuple

T0 = 1_800_000_000


class Row(NamedTuple):
    n: int
    start_s: float
    ms: int
    has_failed: bool = False

    @property
    def end_s(self):
        return self.start_s + self.ms / 1000

    @property
    def status(self):
        return 503 if self.has_failed else 200

    @property
    def ok(self):
        return str(not self.has_failed).lower()


def story(count=60, slow=range(20, 28), failed=range(40, 47)):
    for n in range(count):
        yield Row(
            n, T0 + n + 0.25, 2 if n in failed else 600 if n in slow else 99 + n % 3, n in failed
        )


def iso(t_s, digits=3):
    return datetime.fromtimestamp(t_s, timezone.utc).isoformat()[:19] + f"{t_s % 1:.{digits}f}"[1:]


def common_log(t_s, row):
    date = f"{datetime.fromtimestamp(t_s, timezone.utc):%d/%b/%Y:%H:%M:%S} +0000"
    request = f"GET /items/{row.n}?q=a HTTP/1.1"
    return f'192.0.2.1 - - [{date}] "{request}" {row.status} 73 "-" "Agent/5.000 (X; 1.234 y)"'


def each(line, head="", tail=""):
    return lambda rows: head + "".join(f"{line(row)}\n" for row in rows) + tail


def each_json(record):
    return each(lambda row: json.dumps(record(row)))


def jmeter(r):
    message = '"Test failed:\nexpected 200, got 503"' * r.has_failed
    return f"{r.start_s * 1000:.0f},{r.ms},get,{r.status},OK,Users 1-1,text,{r.ok},{message},1"


def k6_point(r, metric, value):
    tags = {"method": "GET", "name": "http://a/b", "status": str(r.status)}
    tags |= {"expected_response": r.ok} | ({"error_code": "1503"} if r.has_failed else {})
    data = {"time": iso(r.end_s, 6) + "Z", "value": value, "tags": tags}
    return json.dumps({"metric": metric, "type": "Point", "data": data})


def aiperf(r):
    edges = {"request_start_ns": int(r.start_s * 1e9), "request_end_ns": int(r.end_s * 1e9)}
    metrics = {
        "request_latency": {"value": r.ms, "unit": "ms"},
        "time_to_first_token": {"value": r.ms - 80, "unit": "ms"},
        "inter_chunk_latency": {"value": [20.0] * 4, "unit": "ms"},
        "output_sequence_length": {"value": 5, "unit": "tokens"},
    }
    error = {"code": 503, "message": "busy"} if r.has_failed else None
    return {"metadata": edges, "metrics": {} if error else metrics, "error": error}


def older_aiperf(r):
    found = aiperf(r)
    return found | {"metadata": {"timestamp_ns": found["metadata"]["request_start_ns"]}}


def guidellm(prefix):
    def write(rows):
        lists = {"successful": [], "errored": [], "incomplete": []}
        for r in rows:
            one = {f"{prefix}start_time": r.start_s, f"{prefix}end_time": r.end_s}
            one |= {"request_latency": None if r.has_failed else r.ms / 1000, "output_tokens": 5}
            one["time_to_first_token_ms"] = None if r.has_failed else r.ms - 80
            lists["errored" if r.has_failed else "successful"].append(one)
        return json.dumps({"benchmarks": [{"requests": lists}]})

    return write


def vllm(rows, *, has_starts=True):
    rows = list(rows)
    result = {
        "num_prompts": len(rows),
        "ttfts": [0 if r.has_failed else (r.ms - 80) / 1000 for r in rows],
        "itls": [[0.02] * 4 * (not r.has_failed) for r in rows],
        "input_lens": [9] * len(rows),
        "output_lens": [5 * (not r.has_failed) for r in rows],
        "errors": ["Timeout" * r.has_failed for r in rows],
    }
    return json.dumps(
        result | {"start_times": [r.start_s - T0 + 500 for r in rows]} if has_starts else result
    )


def llmperf(r):
    times = {"ttft_s": max(r.ms - 80, 0) / 1000, "end_to_end_latency_s": r.ms / 1000}
    return times | {"error_code": -1 if r.has_failed else None, "number_output_tokens": 5}


def otlp(r):
    span = {"traceId": f"{r.n:032x}", "spanId": "a1", "name": "GET /", "kind": "SPAN_KIND_SERVER"}
    span |= {"startTimeUnixNano": f"{r.start_s * 1e9:.0f}", "parentSpanId": "ff"}
    span["endTimeUnixNano"] = str(int(span["startTimeUnixNano"]) + r.ms * 10**6)
    child = span | {"spanId": "b2", "parentSpanId": "a1", "name": "model"}
    span["status"] = {"code": "STATUS_CODE_ERROR"} if r.has_failed else {}
    return {"resourceSpans": [{"scopeSpans": [{"spans": [child, span]}]}]}


def jaeger(r):
    span = {
        "traceID": f"{r.n:x}",
        "spanID": "a1",
        "operationName": "GET /",
        "duration": r.ms * 1000,
    }
    span["startTime"] = int(r.start_s * 1e6)
    parent = {"refType": "CHILD_OF", "traceID": span["traceID"], "spanID": "a1"}
    child = span | {"spanID": "b2", "references": [parent], "operationName": "model"}
    span["tags"] = [{"key": "error", "type": "bool", "value": r.has_failed}]
    return {"traceID": span["traceID"], "spans": [span, child]}


def zipkin(r):
    span = {"traceId": f"{r.n:x}", "id": "a1", "name": "get /", "timestamp": int(r.start_s * 1e6)}
    span |= {
        "duration": r.ms * 1000,
        "kind": "CLIENT",
        "tags": {"error": ""} if r.has_failed else {},
    }
    return [span | {"kind": "SERVER", "shared": True, "duration": 900, "tags": {}}, span]


def envoy(r, details=""):
    result = "0 DC" if r.has_failed else "200 -"
    return (
        f'[{iso(r.start_s)}Z] "GET /a HTTP/2" {result}{details} 20 1408 {r.ms} 1 "-" "curl" '
        f'"454608a5-737b-4ed7-9182-{r.n:012}" "a" "192.0.2.2:80"'
    )


JMETER = "timeStamp,elapsed,label,responseCode,responseMessage,threadName,dataType,success"
REQUESTS = {
    "csv": each(lambda r: f"{r.start_s},{r.ms},{r.status}", "start,latency_ms,status\n"),
    "csv with dates": each(lambda r: f"{iso(r.end_s)}Z,{r.ms},{r.ok}", "time,latency_ms,ok\n"),
    "json lines": each_json(
        lambda r: (
            {"start": r.start_s, "duration_ms": r.ms} | ({"error": "x"} if r.has_failed else {})
        )
    ),
    "jmeter": each(jmeter, f"{JMETER},failureMessage,Latency\n"),
    "jmeter with no header": each(jmeter),
    "jmeter xml": each(
        lambda r: (
            f'<httpSample t="{r.ms}" lt="1" ts="{r.start_s * 1000:.0f}" s="{r.ok}" lb="get">\n'
            f'  <httpSample t="1" ts="{r.start_s * 1000:.0f}" s="true" lb="get-0"/>\n</httpSample>'
        ),
        '<?xml version="1.0"?>\n<testResults version="1.2">\n',
    ),
    "gatling": each(
        lambda r: (
            f"USER\tShop\tSTART\t{r.start_s * 1000:.0f}\nREQUEST\t\tget\t{r.start_s * 1000:.0f}\t"
            f"{r.end_s * 1000:.0f}\t{'KO' if r.has_failed else 'OK'}\t "
        ),
        f"RUN\tshop.Simulation\tsimulation\t{T0}000\t \t3.9.5\n",
    ),
    "k6 csv": each(
        lambda r: (
            f"http_reqs,{int(r.end_s)},1.000000,GET,http://a/b,{r.status}\n"
            f"http_req_duration,{int(r.end_s)},{r.ms:f},GET,http://a/b,{r.status}"
        ),
        "metric_name,timestamp,metric_value,method,name,status\n",
    ),
    "k6 json": each(
        lambda r: (
            k6_point(r, "http_req_waiting", 1) + "\n" + k6_point(r, "http_req_duration", r.ms)
        ),
        '{"type":"Metric","data":{"name":"http_req_duration"},"metric":"http_req_duration"}\n',
    ),
    "llmperf": lambda rows: json.dumps(list(map(llmperf, rows)), indent=4),
    "aiperf": each_json(aiperf),
    "aiperf 0.1": each_json(older_aiperf),
    "hey": each(
        lambda r: f"{r.ms / 1000:.4f},0.0000,{r.status},{r.start_s - T0:.4f}",
        "response-time,DNS+dialup,status-code,offset\n",
    ),
    "gin": each(
        lambda r: (
            f"[GIN] {iso(r.end_s)[:19].replace('-', '/').replace('T', ' - ')} | {r.status} | "
            f'{r.ms:8}ms |       192.0.2.1 | POST     "/api/chat"'
        )
    ),
    "torchserve": each(
        lambda r: (
            f"{iso(r.end_s)[:23].replace('.', ',')} [INFO ] W-9000-m ACCESS_LOG - /192.0.2.1:5269 "
            f'"POST /predictions/m HTTP/1.1" {r.status} {r.ms:.0f}'
        )
    ),
    "guidellm": guidellm("request_"),
    "guidellm 0.2": guidellm(""),
    "vllm": vllm,
    "vllm with no starts": lambda rows: vllm(rows, has_starts=False),
    "ingress-nginx": each(
        lambda r: (
            f"{common_log(r.end_s, r)} 388 {r.ms / 1000:.3f} [a-b-80] [] 192.0.2.2:80, "
            f"192.0.2.3:80 0, 73 0.001, 0.002 502, 200 {r.n:032x}"
        ),
        "I0302 10:00:00.000000 7 controller.go:190] Backend successfully reloaded\n",
    ),
    "nginx with names": each(
        lambda r: f'{common_log(r.end_s, r)} urt="0.001" rt={r.ms / 1000:.3f}'
    ),
    "nginx with two times": each(
        lambda r: f'{common_log(r.end_s, r)} "-" 0.001 {r.ms / 1000:.3f} .'
    ),
    "nginx json": each_json(
        lambda r: (
            {"time_iso8601": iso(r.end_s)[:19] + "+00:00", "request": "GET /a HTTP/1.1"}
            | {"status": str(r.status), "request_time": f"{r.ms / 1000:.3f}"}
        )
    ),
    "envoy": each(envoy),
    "istio": each(lambda r: envoy(r, ' via_upstream - "TLS error: 1 2"')),
    "envoy json": each_json(
        lambda r: (
            {"start_time": iso(r.start_s) + "Z", "duration": r.ms, "response_flags": "-"}
            | {"response_code": r.status, "method": "GET", "path": "/a"}
        )
    ),
    "traefik": each(lambda r: f'{common_log(r.start_s, r)} {r.n} "a@file" "http://b:80" {r.ms}ms'),
    "traefik json": each(
        lambda r: json.dumps(
            {"StartLocal": iso(r.start_s) + "Z", "Duration": r.ms * 10**6}
            | {"DownstreamStatus": r.status, "time": iso(r.end_s)[:19] + "Z"}
        ),
        'time="2027-01-15T08:00:00Z" level=info msg="Configuration loaded from flags."\n',
    ),
    "otlp": each_json(otlp),
    "otel console": lambda rows: "\n".join(
        json.dumps(
            {"name": "GET /", "context": {"trace_id": f"0x{r.n}", "span_id": "0xa"}}
            | {"start_time": iso(r.start_s) + "Z", "end_time": iso(r.end_s) + "Z"}
            | {"status": {"status_code": "ERROR" if r.has_failed else "UNSET"}},
            indent=4,
        )
        for r in rows
    ),
    "jaeger": lambda rows: json.dumps({"data": list(map(jaeger, rows))}),
    "zipkin": lambda rows: json.dumps(list(map(zipkin, rows))),
}


def steps(line, head=""):
    """Each row is ten steps, one after another."""

    def write(rows):
        total_ms, lines = 0, [head]
        for r in rows:
            total_ms += 10 * r.ms
            date = iso(T0 + total_ms / 1000).replace("T", " ")
            lines.append(line(10 * r.n + 10, r.ms, total_ms, date) + "\n")
        return "".join(lines)

    return write


def titan(step, ms, total_ms, date):
    text = f"{date.replace('.', ',')} - root - INFO - \x1b[31mstep: {step:2}  \x1b[32mloss:  8.1  "
    return "\n".join(
        f"[rank{rank}]:[titan] {text}memory: 4GiB  tps: 1,2\x1b[39m" for rank in (0, 3)
    )


STEPS = {
    "megatron": steps(
        lambda step, ms, _, date: (
            f" [{date}] iteration {step:8}/ 9000 | consumed samples: 5 | "
            f"elapsed time per iteration (ms): {ms:.1f} | lm loss: 3.2 |"
        )
    ),
    "megatron in seconds": steps(
        lambda step, ms, *_: (
            f"[default7]: iteration {step}/ 9000 | "
            f"elapsed time per iteration (s): {ms / 1000} | lm loss: 3.2 |"
        )
    ),
    "torchtitan": steps(titan, f"[rank0]:[titan] {iso(T0)} - INFO - Training starts at step 1\n"),
    "modded-nanogpt": steps(
        lambda step, _, total_ms, __: f"step:{step}/900 train_time:{total_ms}ms step_avg:1.00ms"
    ),
    "nanogpt": steps(lambda step, ms, *_: f"iter {step}: loss 9.02, time {ms:.2f}ms, mfu 36.3%"),
    "build-nanogpt": steps(lambda step, ms, *_: f"step {step:5} | loss: 9.0 | dt: {ms:.2f}ms | 1"),
}
