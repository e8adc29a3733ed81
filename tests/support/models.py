"""Models for real servers: a small public one, and a tiny one with seeded weights."""

import os
import random
import shutil
import struct
import urllib.request

from tests.support.images import BUILD, one_at_a_time

ENCODER = "Xenova/all-MiniLM-L6-v2"
_WIDTH = 64


def encoder_folder():
    """A folder with the encoder's tokenizer and ONNX weights, fetched once."""
    folder, hub = BUILD / "encoder", os.environ.get("HF_ENDPOINT", "https://huggingface.co")
    with one_at_a_time("encoder"):
        for name in ("tokenizer.json", "onnx/model_quantized.onnx"):
            if not (path := folder / name).exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                url = f"{hub}/{ENCODER}/resolve/main/{name}"
                with urllib.request.urlopen(url, timeout=300) as reply:
                    with open(partial := path.with_suffix(".part"), "wb") as file:
                        shutil.copyfileobj(reply, file)
                    partial.rename(path)
    return folder


def gguf(seed):
    """A Llama of one layer, whose tokens are the printable ASCII characters."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += ["\u2581", *map(chr, range(33, 127))]
    kinds = [2, 3, 3, *[6] * 256, *[1] * 95]
    sizes = {"context_length": 256, "embedding_length": _WIDTH, "block_count": 1}
    sizes |= {"feed_forward_length": _WIDTH, "attention.head_count": 1}
    values = {f"llama.{name}": struct.pack("<II", 4, size) for name, size in sizes.items()}
    values |= {
        "general.architecture": struct.pack("<I", 8) + _text("llama"),
        "llama.attention.layer_norm_rms_epsilon": struct.pack("<If", 6, 1e-5),
        "tokenizer.ggml.model": struct.pack("<I", 8) + _text("llama"),
        "tokenizer.ggml.tokens": _array(8, list(map(_text, tokens))),
        "tokenizer.ggml.scores": _array(6, [bytes(4)] * len(tokens)),
        "tokenizer.ggml.token_type": _array(5, [struct.pack("<i", kind) for kind in kinds]),
    }
    matrices = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    shapes = dict.fromkeys(("token_embd", "output"), (_WIDTH, len(tokens)))
    shapes |= dict.fromkeys(("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"), (_WIDTH,))
    shapes |= {f"blk.0.{name}": (_WIDTH, _WIDTH) for name in matrices}

    head, data, draw = (
        b"GGUF" + struct.pack("<IQQ", 3, len(shapes), len(values)),
        b"",
        random.Random(seed),
    )
    head += b"".join(_text(name) + value for name, value in values.items())
    for name, shape in shapes.items():
        head += _text(f"{name}.weight")
        head += struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, 0, len(data))
        count = shape[0] * (shape[1] if shape[1:] else 1)
        silent = _WIDTH * 259 if name == "output" else 0  # It never says a byte, or ends.
        numbers = [0] * silent + [draw.gauss(0, 1) for _ in range(count - silent)]
        data += struct.pack(f"<{count}f", *numbers)
    return head + bytes(-len(head) % 32) + data


def _text(text):
    return struct.pack("<Q", len(text.encode())) + text.encode()


def _array(kind, items):
    return struct.pack("<IIQ", 9, kind, len(items)) + b"".join(items)
