# The base brings torch, NCCL, Transformer Engine and flash-attn, built for each other. Its tag pins them.
ARG BASE=nvcr.io/nvidia/pytorch:26.08-py3
FROM ${BASE}

COPY . /opt/pretrain-engine
RUN /opt/pretrain-engine/docker/install.sh cuda

# For scripts that import Transformer Engine, and so start CUDA, before they import the engine.
ENV CUDA_DEVICE_MAX_CONNECTIONS=1
WORKDIR /workspace
CMD ["pretrain-engine", "--help"]
