# From the repository's root: docker build --file cluster/Dockerfile --tag kendo-tune:0.3.0 .
# PyPI's torch bundles its own CUDA libraries; the node supplies the driver.
FROM python:3.11-slim-bookworm

# KubeRay's health probes call wget, and the launcher ssh and rsync.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 ray

WORKDIR /app
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY kendo_tune kendo_tune
# ray[default] has the job server that a RayJob is submitted to.
RUN pip install --no-cache-dir --constraint constraints.txt ".[examples]" "ray[default]"
COPY examples examples
USER ray
# `ray up` expands ~ in file_mounts from the image's HOME, and uses /root if that is unset.
ENV HOME=/home/ray
# Docker would create the parent directory of the mounted token with root as its owner.
RUN mkdir "$HOME/.ray"
