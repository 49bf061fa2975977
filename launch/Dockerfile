# `launch/tpu.sh gke` builds this with a run inside. From the checkout, `docker build -f launch/Dockerfile .` gives
# an image with comap alone. The base has gcloud, which brings weights and data from the bucket.
FROM gcr.io/google.com/cloudsdktool/google-cloud-cli:slim
RUN apt-get update && apt-get install -y --no-install-recommends python3-pip && rm -rf /var/lib/apt/lists/*

COPY launch/worker.sh /opt/comap/worker.sh
COPY . /opt/comap/code
RUN UV_NO_CACHE=1 bash /opt/comap/worker.sh install

ENV PATH=/opt/comap/venv/bin:$PATH
WORKDIR /opt/comap/code
CMD ["comap", "--help"]
