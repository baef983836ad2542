# An LMI image with djl_neo installed. It serves as the base does, and runs `djl-neo neo` as a SageMaker Neo job.
#
#   docker build --build-arg BASE_IMAGE=<an LMI image, 0.33 or later> -t lmi-djl-neo .
ARG BASE_IMAGE=763104351884.dkr.ecr.us-west-2.amazonaws.com/djl-inference:0.40.0-lmi31.0.0-cu130
FROM ${BASE_IMAGE}

# --no-deps: the image's torch and transformers are matched to its runtime, and pip must not replace them.
COPY setup.py pyproject.toml README.md /tmp/djl_neo_source/
COPY djl_neo /tmp/djl_neo_source/djl_neo
RUN python3 -m pip install --no-cache-dir --no-deps /tmp/djl_neo_source \
    && python3 -m pip install --no-cache-dir botocore \
    && rm -r /tmp/djl_neo_source \
    && python3 -c "import djl_neo.pipeline, safetensors, transformers"

COPY scripts/docker_entrypoint.sh /usr/local/bin/djl-neo-entrypoint.sh
ENTRYPOINT ["/usr/local/bin/djl-neo-entrypoint.sh"]
CMD ["serve"]
