# The image of the operator, its movers, the hub and the gateway. See docs/chart.md.

# Any Debian or Ubuntu with Python 3.11 or later.
ARG BASE=debian:bookworm-slim

FROM ${BASE} AS runtime
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates librbd1 python3 \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb \
    && useradd --uid 65532 --user-group --home-dir /tmp --shell /usr/sbin/nologin blockhaul

FROM runtime AS build
RUN apt-get update && apt-get install --yes --no-install-recommends python3-venv
ARG EXTRAS=gateway,hub,kubernetes,spoke
# For a mirror of the package index.
ARG PIP_INDEX_URL
ARG PIP_CERT
COPY LICENSE README.md pyproject.toml /source/
COPY deploy /source/deploy
COPY src /source/src
RUN python3 -m venv /opt/blockhaul \
    && /opt/blockhaul/bin/pip install --no-cache-dir "/source[${EXTRAS}]" \
    && /opt/blockhaul/bin/pip uninstall --yes pip setuptools

FROM runtime
COPY --from=build /opt/blockhaul /opt/blockhaul
ENV PATH=/opt/blockhaul/bin:/usr/sbin:/usr/bin:/sbin:/bin
LABEL org.opencontainers.image.title=blockhaul org.opencontainers.image.licenses=Apache-2.0
USER 65532:65532
ENTRYPOINT ["blockhaul"]
CMD ["--help"]
