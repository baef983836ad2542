#!/usr/bin/env bash
# Entry point of the derived image: LMI's own, but for the Neo job.
set -euo pipefail

stock=${LMI_ENTRYPOINT:-/usr/local/bin/dockerd-entrypoint.sh}

if [[ -n ${SM_NEO_EXECUTION_CONTEXT:-} ]]; then
  # Without the variable LMI's script sets up CUDA's compatibility libraries and then runs the command that it is given.
  exec env -u SM_NEO_EXECUTION_CONTEXT "$stock" exec python3 -m djl_neo neo
fi
exec "$stock" "$@"
