# From the repository's root: docker build -f deploy/Dockerfile -t localhost/moorage .
FROM python:3.11-slim AS build
WORKDIR /source
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY src src
RUN python -m venv /opt/moorage \
 && /opt/moorage/bin/pip install --no-cache-dir --constraint constraints.txt '.[gpu,kube,postgres]'

FROM python:3.11-slim
COPY --from=build /opt/moorage /opt/moorage
RUN useradd --uid 10001 --create-home --home-dir /data moorage
USER 10001
WORKDIR /data
ENV PATH=/opt/moorage/bin:$PATH XDG_CONFIG_HOME=/data XDG_STATE_HOME=/data
EXPOSE 7447 7448
ENTRYPOINT ["moorage"]
CMD ["serve", "--listen", "0.0.0.0:7447"]
