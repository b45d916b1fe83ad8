# The tests pull nothing, so these stand in for the two public images of infra/compose.yaml. The programs are real.
ARG BASE

FROM ${BASE} AS postgres
RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends postgresql-15 \
    && rm -rf /var/lib/postgresql/*
COPY start-postgres /
ENV PATH=/usr/lib/postgresql/15/bin:$PATH PGDATA=/var/lib/postgresql/data
USER postgres
STOPSIGNAL SIGINT
ENTRYPOINT ["/start-postgres"]

FROM ${BASE} AS seaweedfs
RUN apt-get update && apt-get install --yes --no-install-recommends wget
COPY weed /usr/bin/
ENTRYPOINT ["weed"]
