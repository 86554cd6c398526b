#!/bin/sh
# Usage: install.sh vllm|sglang DIR
# Makes an environment in DIR in which the engine runs on a CPU, and fetches the tests' model.
# The engines require gigabytes of CUDA libraries, so their dependencies are chosen here.
# Nothing here may import an engine: see offline.sh.
set -eu

case ${1-}:$# in
    vllm:2 | sglang:2) engine=$1 venv=$2 here=$(dirname "$0") ;;
    *) echo "usage: $0 vllm|sglang DIR" >&2; exit 2 ;;
esac

add() {
    "$venv/bin/pip" install --quiet --no-compile --no-warn-conflicts \
        --constraint "$here/../../constraints.txt" "$@"
}

if [ -e "$venv" ] && [ ! -e "$venv/pyvenv.cfg" ]; then
    echo "$0: will not replace $venv, which is not a virtual environment" >&2
    exit 1
fi
"${PYTHON:-python3}" -m venv --clear "$venv"
add torch triton 'transformers==5.27.*' llguidance openai hypothesis pytest \
    aiohttp blake3 cachetools cbor2 distro einops 'fastapi<0.137' gguf ijson jsonschema loguru \
    'meteorjson<4' openai-harmony partial-json-parser pillow prometheus-client protobuf psutil \
    py-cpuinfo pybase64 python-multipart pyzmq requests sentencepiece setproctitle tiktoken \
    uvicorn uvloop xxhash zstandard
add --no-deps apache-tvm-ffi==0.1.11 compressed-tensors==0.18.0 xgrammar==0.2.9

if [ "$engine" = vllm ]; then
    add 'fastapi<0.137' 'model-hosting-container-standards<1' prometheus-fastapi-instrumentator \
        unearth watchfiles
    add --no-deps vllm==0.36.0
    "$here/build_vllm_kernels.sh" "$venv"
else
    add dill interegular scipy soundfile
    add --no-deps sglang==1.0.1 torchvision==0.28.0
    packages=$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
    # This file describes operators that do not load beside a CPU build of torch.
    : > "$packages/torchvision/_meta_registrations.py"
    # SGLang imports its compiled kernels even where it calls none.
    cat > "$packages/sgl_kernel.py" << 'END'
def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*args, **kwargs):
        raise NotImplementedError(f"sgl_kernel.{name} is not installed")

    return missing
END
fi

"$venv/bin/hf" download --quiet HuggingFaceTB/SmolLM2-135M-Instruct \
    --include '*.json' --include '*.safetensors' --include '*.txt'
