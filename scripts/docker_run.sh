#!/usr/bin/env bash
# Serves a folder made by `djl-neo pack` in an LMI image, mounted read-only as on a SageMaker endpoint.
#
#   scripts/docker_run.sh FOLDER [docker run options]
#
# IMAGE  the image (default: the LMI image of the folder's option.runtime)
# PORT   the port on 127.0.0.1 (default 8080)
# GPUS   the value of --gpus (default: all, or none for the embedded runtime)
set -euo pipefail

refuse() {
  echo "$1" >&2
  exit 2
}

[[ $# -ge 1 ]] || refuse "usage: $0 FOLDER [docker run options]"
[[ -f $1/serving.properties ]] || refuse "$1 has no serving.properties; make the folder with \`djl-neo pack\`"
folder=$(cd -- "$1" && pwd)
shift

registry=763104351884.dkr.ecr.us-west-2.amazonaws.com/djl-inference
runtime=$(sed -nE 's/^[[:space:]]*option\.runtime[[:space:]=:]+([[:alpha:]_]+).*/\1/p' "$folder/serving.properties" |
  tail -n 1 | tr '[:upper:]' '[:lower:]')
case $runtime in
  trtllm) image=$registry:0.33.0-tensorrtllm0.21.0-cu128 gpus=all ;;
  vllm) image=$registry:0.40.0-lmi31.0.0-cu130 gpus=all ;;
  # The vLLM image carries every package that the embedded runtime imports.
  embedded) image=$registry:0.40.0-lmi31.0.0-cu130 gpus=none ;;
  *) image='' gpus=all ;;
esac
image=${IMAGE:-$image}
gpus=${GPUS:-$gpus}
[[ -n $image ]] || refuse "$folder/serving.properties names no option.runtime that has a published image; set IMAGE"

# --mount reads a line of CSV, so a path with a comma or a quote has to be quoted.
# The volume keeps downloads and builds from one run to the next.
options=(--rm --shm-size 16g --publish "127.0.0.1:${PORT:-8080}:8080"
  --mount "type=bind,\"source=${folder//\"/\"\"}\",target=/opt/ml/model,readonly"
  --mount "type=volume,source=djl-neo-cache,target=/tmp/.cache"
  --env OPT_OUT_TRACKING=true)
# A folder that ships a cache, as a Neo job's output does, must go on finding it.
[[ -d $folder/djl_neo_cache ]] || options+=(--env OPTION_BUILD_CACHE_DIR=/tmp/.cache/djl_neo)
[[ $gpus == none ]] || options+=(--gpus "$gpus")
# Passed by name, which keeps the token out of the process list.
[[ -z ${HF_TOKEN:-} ]] || options+=(--env HF_TOKEN)

exec docker run "${options[@]}" "$@" "$image" serve
