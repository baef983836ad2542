#!/usr/bin/env bash
# Entry point of the derived image: LMI's own, but for the Neo job.
set -euo pipefail

stock=${LMI_ENTRYPOINT:-/usr/local/bin/dockerd-entrypoint.sh}

if [[ -n ${SM_NEO_EXECUTION_CONTEXT:-} ]]; then
  # On an older driver LMI's script adds CUDA's compatibility libraries to the path. We take that from it and no more:
  # it also turns SM_NUM_GPUS into a parallel degree, and the job's GPU count must not reach the output.
  # shellcheck disable=SC2016
  libraries=$(env -u SM_NEO_EXECUTION_CONTEXT "$stock" 'echo "$LD_LIBRARY_PATH"' | tail -n 1) || libraries=''
  [[ -z $libraries ]] || export LD_LIBRARY_PATH=$libraries
  exec python3 -m djl_neo neo
fi
exec "$stock" "$@"
