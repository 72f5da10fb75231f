# The base brings torch, NCCL, Transformer Engine and flash-attn, built for each other. Its tag pins them.
# This one has Transformer Engine 2.18.0, the release that tests/te runs. Change them together.
ARG BASE=nvcr.io/nvidia/pytorch:26.08-py3
FROM ${BASE}

COPY . /opt/pretrain-engine
RUN /opt/pretrain-engine/docker/install.sh cuda

WORKDIR /workspace
CMD ["pretrain-engine", "--help"]
