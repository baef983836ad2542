#!/usr/bin/env bash
# Makes an environment with a CPU build of vLLM (about 7 GB), for `make test-vllm` and `make test-lmi`.
#
#   scripts/setup_vllm_env.sh FOLDER VLLM TORCH_VERSION TORCHVISION_VERSION [further requirements]
set -euo pipefail

[ $# -ge 4 ] || { echo "usage: $0 FOLDER VLLM TORCH_VERSION TORCHVISION_VERSION [requirement...]" >&2; exit 2; }
folder=$1 torch=$3
requirements=("$2" "torchvision==$4" "${@:5}")
if [ "$(cat "$folder/.installed" 2>/dev/null)" = "${requirements[*]}" ]; then
    exit 0
fi

"${PYTHON:-python3}" -m venv "$folder"
"$folder/bin/python" -m pip install --quiet uv

# The wheel asks for torch's "+cpu" build, which PyPI lacks; the plain build of that version has the same CPU code.
# The vision-language models import torchvision. None needs the packages for sound and video.
cat > "$folder/overrides.txt" <<END
torch==$torch
torchvision==$4
torchaudio; sys_platform == "none"
torchcodec; sys_platform == "none"
END
"$folder/bin/uv" pip install --quiet --compile-bytecode --python "$folder/bin/python" --override "$folder/overrides.txt" \
    "${requirements[@]}" pytest hypothesis psutil
echo "${requirements[*]}" > "$folder/.installed"
