#!/usr/bin/env bash
# The tests read properties with Java's own reader, and fetch DJL's Python worker with Maven. This installs what is missing.
#
#   scripts/provide_java.sh FOLDER    where a conda-forge build goes, if the system's packages cannot be installed
set -euo pipefail

folder=${1:?usage: provide_java.sh FOLDER}
if command -v javac >/dev/null && command -v mvn >/dev/null; then
  exit 0
fi

as_root=()
[[ $(id -u) == 0 ]] || as_root=(sudo --non-interactive)
if command -v apt-get >/dev/null && "${as_root[@]}" true 2>/dev/null; then
  "${as_root[@]}" apt-get update -qq
  exec "${as_root[@]}" apt-get install -y -qq default-jdk-headless maven
fi
for manager in micromamba mamba conda; do
  if command -v $manager >/dev/null; then
    exec $manager create --yes --quiet --prefix "$folder" --override-channels --channel conda-forge openjdk=17 maven
  fi
done
echo "The tests need a JDK (17) and Maven; install them, as with: sudo apt-get install default-jdk-headless maven" >&2
exit 1
