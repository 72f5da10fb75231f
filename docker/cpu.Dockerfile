FROM python:3.12-slim

# Where torch's builds without CUDA are. The usual build brings several GB of GPU libraries.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu

COPY . /opt/pretrain-engine
RUN TORCH_INDEX="${TORCH_INDEX}" /opt/pretrain-engine/docker/install.sh cpu

WORKDIR /workspace
CMD ["pretrain-engine", "--help"]
