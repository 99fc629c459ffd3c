# From the repository's root: docker build -f deploy/Dockerfile -t tailcause .
ARG BASE=python:3.13-slim

FROM $BASE AS build
COPY . /source
RUN python -m venv /opt/tailcause && /opt/tailcause/bin/pip install --no-cache-dir '/source[otlp]'

FROM $BASE
COPY --from=build /opt/tailcause /opt/tailcause
# NVIDIA's runtime mounts NVML for these, without reserving a GPU.
ENV PATH=/opt/tailcause/bin:$PATH NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=utility
ENTRYPOINT ["tailcause"]
CMD ["watch", "--json"]
