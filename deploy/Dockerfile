# Build it from the repository's root: docker build -f deploy/Dockerfile -t stallwatch .
# The image has no torch. Jobs keep their own images, and get only a copy of the hooks.
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY stallwatch stallwatch
COPY trainer_hooks trainer_hooks
COPY exporters exporters
COPY detector detector
COPY dashboards dashboards
COPY launcher launcher
RUN python -m venv /opt/stallwatch && /opt/stallwatch/bin/pip install --no-cache-dir ".[bus,explorer,kubernetes,postgres]"

FROM ${BASE}
COPY --from=build /opt/stallwatch /opt/stallwatch
# A new Docker volume takes its owner from this folder.
RUN useradd --uid 10001 --user-group --create-home --home-dir /var/lib/stallwatch stallwatch
ENV PATH=/opt/stallwatch/bin:$PATH
USER 10001:10001
ENTRYPOINT ["stallwatch"]
CMD ["--help"]
