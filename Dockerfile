# One target for each framework: their CUDA libraries overwrite each other.
# The wheels bring those libraries, so the small `base` images are enough.
ARG BASE_IMAGE

FROM ${BASE_IMAGE:-nvidia/cuda:12.5.1-base-ubuntu24.04} AS tensorflow
COPY docker/install.sh /opt/harness/
RUN bash /opt/harness/install.sh python
COPY requirements/tensorflow.txt requirements/tensorflow-cuda.txt /opt/harness/locks/
RUN bash /opt/harness/install.sh locks && bash /opt/harness/install.sh link-cuda
COPY user/requirements.txt /opt/harness/extra.txt
RUN bash /opt/harness/install.sh extras
COPY . /opt/harness/source/
RUN bash /opt/harness/install.sh harness
ENV PATH=/opt/venv/bin:$PATH HOME=/home/harness USER=harness
LABEL harness.framework=tensorflow
USER 1000:1000
WORKDIR /workspace
ENTRYPOINT ["/opt/harness/source/docker/entrypoint.sh"]

FROM ${BASE_IMAGE:-nvidia/cuda:13.0.3-base-ubuntu24.04} AS torch
COPY docker/install.sh /opt/harness/
RUN bash /opt/harness/install.sh python
COPY requirements/torch.txt /opt/harness/locks/
RUN bash /opt/harness/install.sh locks
COPY user/requirements.txt /opt/harness/extra.txt
RUN bash /opt/harness/install.sh extras
COPY . /opt/harness/source/
RUN bash /opt/harness/install.sh harness
ENV PATH=/opt/venv/bin:$PATH HOME=/home/harness USER=harness
LABEL harness.framework=torch
USER 1000:1000
WORKDIR /workspace
ENTRYPOINT ["/opt/harness/source/docker/entrypoint.sh"]
