#!/bin/sh
# Usage: offline.sh COMMAND...
# Runs a command with vLLM and SGLang set up for a CPU, in a network that has only loopback.
# Otherwise both would contact an outside address to learn their own, and vLLM would report usage.
set -eu

[ $# -gt 0 ] || { echo "usage: $0 COMMAND..." >&2; exit 2; }

export DO_NOT_TRACK=1 GLOO_SOCKET_IFNAME=lo HF_HUB_OFFLINE=1 CUDA_VISIBLE_DEVICES= TRITON_INTERPRET=1
export OMP_NUM_THREADS="${OMP_NUM_THREADS:-1}"  # The processes would fight over the cores.
export VLLM_HOST_IP=127.0.0.1 VLLM_NO_USAGE_STATS=1
export VLLM_TARGET_DEVICE=cpu VLLM_CPU_OMP_THREADS_BIND=nobind
export SGLANG_HOST_IP=127.0.0.1 SGLANG_USE_CPU_ENGINE=1
# A client would send even its requests for loopback to a proxy.
export NO_PROXY='*' no_proxy='*'
# Each of an engine's processes imports thousands of modules, which pip has not compiled.
unset PYTHONDONTWRITEBYTECODE

[ "$(id -u)" = 0 ] && user= || user=--map-root-user
exec unshare --net $user sh -c \
    'PATH=$PATH:/usr/sbin:/sbin ip link set lo up && exec "$@"' "$0" "$@"
