# The image for rayjob.yaml. From the root of this repository:
#
#   docker build --file clusters/Dockerfile --tag YOUR_REGISTRY/ray-ood:0.1.0 .
#
# The base has no CUDA, since torch brings its own: CUDA 13, for which a node needs driver 580 or later.
FROM rayproject/ray:2.61.0-py311-cpu
# Kubernetes mounts the node's driver into a pod that has a GPU, on GKE at this path.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
WORKDIR /home/ray/ray-ood
COPY --chown=ray pyproject.toml README.md LICENSE tune_waterbirds.py clusters/versions.txt ./
COPY --chown=ray search_spaces search_spaces
COPY --chown=ray ray_ood ray_ood
RUN pip install --no-cache-dir --constraint versions.txt . \
    && python -c "import torch; assert torch.version.cuda, 'This torch cannot use a GPU.'"
