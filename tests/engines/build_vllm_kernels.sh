#!/bin/sh
# Usage: build_vllm_kernels.sh DIR
# Adds CPU kernels to the vLLM in the environment DIR, because its wheel has only CUDA's.
# vLLM's own build would clone oneDNN, which the tests do not need.
# vLLM loads this library only on x86 processors that have AVX2 and lack AVX-512.
set -eu

venv=$(cd "$1" && pwd)
packages=$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
version=$("$venv/bin/python" -c 'import importlib.metadata as m; print(m.version("vllm"))')

mkdir "$venv/source"
cd "$venv/source"
# `pip download` would run vLLM's setup.py, and first install all that it builds with.
"$venv/bin/unearth" --no-binary --download . "vllm==$version" > /dev/null
tar -xf vllm-*.tar.gz --strip-components=1 "vllm-$version/csrc"
cd csrc/cpu

# Attention is compiled once for each head size, and the tests' model has heads of 64.
sed -i -e '/^HEAD_DIMS_32 =/s/\[.*/[64]/' -e '/^HEAD_DIMS_16 =/s/\[.*/[]/' \
    generate_cpu_attn_dispatch.py
"$venv/bin/python" generate_cpu_attn_dispatch.py
sed -i '/^  \/\/ Quantization$/,/^#endif/d' torch_bindings.cpp  # oneDNN's operators

for name in activation cpu_attn cpu_fused_moe cpu_isa dynamic_4bit_int_moe_cpu fp8_quant \
    layernorm mamba_cpu mla_decode pos_encoding sampling_kernels sgl-kernels/fla \
    spec_decode_utils topk_topp_exact torch_bindings utils; do
    echo "Compiling $name.cpp"
    ${CXX:-g++} -c $name.cpp -std=gnu++20 -O1 -fPIC -fopenmp -mavx2 -mf16c -w \
        -DPy_LIMITED_API=3 -DTORCH_EXTENSION_NAME=_C_AVX2 -DVLLM_CPU_EXTENSION -DVLLM_NUMA_DISABLED \
        -I.. -I"$packages/torch/include" -I"$packages/torch/include/torch/csrc/api/include" \
        -I"$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("include"))')"
done
${CXX:-g++} -shared -fopenmp ./*.o -L"$packages/torch/lib" -ltorch -ltorch_cpu -lc10 \
    -o "$packages/vllm/_C_AVX2.abi3.so"
# The names that vLLM looks for on a processor with AVX-512.
ln -sf _C_AVX2.abi3.so "$packages/vllm/_C_AVX512.abi3.so"
ln -sf _C_AVX2.abi3.so "$packages/vllm/_C.abi3.so"
rm -r "$venv/source"
