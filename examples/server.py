"""A small inference server: sentence embeddings on the CPU, behind uvicorn.

pip install torch transformers fastapi uvicorn opentelemetry-sdk opentelemetry-exporter-otlp
tailcause run --otlp-http 4318 -- python examples/server.py --otlp http://127.0.0.1:4318
python examples/server.py --embedded
curl 'http://127.0.0.1:8000/embed?text=hello'
"""

import argparse
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import torch
import uvicorn
from fastapi import FastAPI
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from transformers import AutoModel, AutoTokenizer

import tailcause

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def build(model_name: str, otlp: str | None, embedded: bool) -> FastAPI:
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    model = AutoModel.from_pretrained(model_name).eval()
    provider = TracerProvider(resource=Resource.create({"process.pid": os.getpid()}))
    if otlp:
        exporter = OTLPSpanExporter(f"{otlp}/v1/traces")
        provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=500))
    tracer = provider.get_tracer(__name__)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        yield
        provider.shutdown()

    app = FastAPI(lifespan=lifespan)
    if embedded:
        app.add_middleware(tailcause.ExplainMiddleware)

    @app.get("/embed")
    def embed(text: str) -> list[float]:
        with tracer.start_as_current_span("embed", kind=trace.SpanKind.SERVER) as span:
            tokens = tokenizer(text, return_tensors="pt", truncation=True)
            span.set_attribute("gen_ai.usage.input_tokens", tokens["input_ids"].shape[1])
            with torch.inference_mode():
                return model(**tokens).last_hidden_state.mean(dim=1)[0].tolist()

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default=MODEL, help="a name on huggingface.co, or a folder")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--otlp", metavar="URL", help="send traces here")
    parser.add_argument("--embedded", action="store_true", help="log a line for each slow request")
    options = parser.parse_args()
    app = build(options.model, options.otlp, options.embedded)
    uvicorn.run(app, port=options.port, log_level="warning")
