"""Times llama.cpp's own benchmark on a Llama model's float32 weights."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

from benchmarks.peers import LLAMA_VARIABLE


def program() -> Path | None:
    library = os.environ.get(LLAMA_VARIABLE)
    return Path(library).parents[1] / "bin" / "llama-bench" if library else None


def save(model: Any, path: Path) -> None:
    """With no tokenizer, as `llama-bench` feeds random ids."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates adjacent items, where transformers rotates halves.
            weight = (
                weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        writer.add_tensor(names.get_name(name, [".weight"]), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def seconds(path: Path, prompt_tokens: int, new_tokens: int, threads: int) -> float:
    """For a prompt and then one token at a time, after a warm-up, with no sampling."""
    work = ["-p", 0, "-n", 0, "-pg", f"{prompt_tokens},{new_tokens}", "-t", threads, "-r", 1]
    command = map(str, [program(), "-m", path, *work, "-o", "json"])
    (result,) = json.loads(subprocess.run(list(command), capture_output=True, check=True).stdout)
    return result["avg_ns"] / 1e9
