"""Every cache that warmcontainer keeps, one row each."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from warmcontainer.text.units import version_tuple

# Paths inside containers never change: Triton stores full paths, and JAX hashes its own.
ROOT = "/var/cache/warmcontainer"
DRIVER_MAX_BYTES = 4 << 30

# A scope says what a cache is kept per; see keys.part_for.
DRIVER, TAG, CPU, IMAGE, DOWNLOADS = SCOPES = ("driver", "tag", "cpu", "image", "downloads")

# Setting these would move access tokens into the cache, or hide the image's own files.
NEVER_SET = ("HOME", "XDG_CACHE_HOME", "HF_HOME", "PYTHONPYCACHEPREFIX")


# What a cache's entries check of the code that they were made from.
CONTENT, MTIME, NOTHING = "content", "mtime", "nothing"


class Kind(NamedTuple):
    name: str
    variable: str
    """Names the folder. Empty for a row that only changes settings."""
    scope: str
    default_place: str = ""
    """Where the library caches by itself. `{home}` and `{user}` are the container user's."""
    settings: Mapping[str, str] = {}
    flag: str = ""
    """Set if `variable` holds command-line flags, of which this one names the folder."""
    needs: tuple[str, str] | None = None
    """A framework and its first version that accepts the setting. Earlier ones die of it."""
    also_read_by: tuple[str, str] | None = None
    """The same for a framework that need not be there, but reads the variable if it is."""
    opt_in: bool = False
    frameworks: tuple[str, ...] | None = None
    """Those whose generated files keep it. None stands for all."""
    bound_to_gpu: bool = False
    """Whether an entry is an error on another GPU model, and not a miss."""
    leftovers: str = ""
    """Names the function of `store.leftovers` that finds what a killed container leaves."""

    checks: str = CONTENT
    """Of its least careful input. Any but CONTENT can serve stale code."""
    compiles_library_only: bool = False
    """Whether its sources all lie in its own package, which a mount of data cannot change."""
    freezes_variables: bool = False
    """Whether entries hold values that the program read from its environment."""
    unchecked_folder: str = ""
    """The one subfolder that can be stale, in a cache that otherwise checks itself."""
    stays_here: str = ""
    """A pattern for the start of paths that must not leave this host."""
    is_users_own: bool = False
    subfolders: Mapping[str, str] = {}
    """More variables, each for a path below the kind's own."""

    @property
    def is_bound_to_hardware(self) -> bool:
        return self.scope == CPU or self.bound_to_gpu

    @property
    def path(self) -> str:
        return f"{ROOT}/{self.name}" if self.scope == DRIVER else f"{ROOT}/{self.scope}/{self.name}"


CUDA = Kind(
    "cuda",
    "CUDA_CACHE_PATH",
    DRIVER,
    "{home}/.nv/ComputeCache",
    {"CUDA_CACHE_MAXSIZE": str(DRIVER_MAX_BYTES)},
)
# Its files check the content of their sources. Python's own would go by size and time, so it is
# told to write none.
BYTECODE = Kind("bytecode", "PYTHONPYCACHEPREFIX", IMAGE, settings={"PYTHONDONTWRITEBYTECODE": "1"})
_TORCH = ("pytorch",)
KINDS = (
    CUDA,
    # Inductor builds CPU code with -march=native, and vLLM keeps Inductor's cache inside its own.
    Kind(
        "inductor", "TORCHINDUCTOR_CACHE_DIR", CPU, "/tmp/torchinductor_{user}",
        {"TORCHINDUCTOR_FX_GRAPH_CACHE": "1"}, frameworks=_TORCH,
        # It misses a changed backward. vLLM refuses to start with TORCHINDUCTOR_AUTOGRAD_CACHE=0.
        unchecked_folder="aotautograd", stays_here="aotautograd/",
    ),
    Kind(
        "vllm", "VLLM_CACHE_ROOT", CPU, "{home}/.cache/vllm", frameworks=_TORCH,
        stays_here="assets/",
    ),
    Kind(
        "triton", "TRITON_CACHE_DIR", TAG, "{home}/.triton/cache",
        {"TRITON_CACHE_AUTOTUNING": "1"}, frameworks=_TORCH, leftovers="cut_triton_entries",
    ),
    Kind(
        "jiterator", "PYTORCH_KERNEL_CACHE_PATH", TAG, "{home}/.cache/torch/kernels",
        frameworks=_TORCH,
    ),
    Kind(
        "jax", "JAX_COMPILATION_CACHE_DIR", TAG, "",
        {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}, frameworks=("jax",),
        leftovers="truncated_jax_entries",
    ),
    Kind("cupy", "CUPY_CACHE_DIR", TAG, "{home}/.cupy/kernel_cache", frameworks=(), checks=NOTHING),
    Kind("deepgemm", "DG_JIT_CACHE_DIR", TAG, "{home}/.deep_gemm", frameworks=_TORCH),
    Kind(
        "torch-extensions", "TORCH_EXTENSIONS_DIR", IMAGE, "{home}/.cache/torch_extensions",
        frameworks=_TORCH, leftovers="torch_extension_locks", checks=MTIME,
    ),
    Kind(
        "numba", "NUMBA_CACHE_DIR", IMAGE, "{home}/.cache/numba", frameworks=(), checks=NOTHING,
        freezes_variables=True,
    ),
    Kind(
        "sglang", "SGLANG_CACHE_DIR", IMAGE, "{home}/.cache/sglang", frameworks=_TORCH,
        checks=MTIME, compiles_library_only=True,
        subfolders={"SGLANG_DG_CACHE_DIR": "deep_gemm", "SGLANG_JIT_CACHE_DIR": "jit"},
        # Beside its kernels, it keeps weights and tables of the model.
        stays_here="(?!(deep_gemm|jit|cute_aot|flashinfer)/)",
    ),
    Kind(
        "flashinfer", "FLASHINFER_WORKSPACE_BASE", IMAGE, "{home}/.cache/flashinfer",
        frameworks=_TORCH, checks=MTIME, compiles_library_only=True,
    ),
    Kind("warp", "WARP_CACHE_PATH", IMAGE, "{home}/.cache/warp", frameworks=(), checks=NOTHING),
    Kind(
        "tilelang", "TILELANG_CACHE_DIR", IMAGE, "{home}/.tilelang/cache",
        frameworks=_TORCH, checks=NOTHING,
    ),
    Kind(
        "tvm-ffi", "TVM_FFI_CACHE_DIR", IMAGE, "{home}/.cache/tvm-ffi",
        frameworks=_TORCH, checks=MTIME,
    ),
    Kind("quack", "QUACK_CACHE_DIR", IMAGE, checks=NOTHING, frameworks=_TORCH),
    Kind("cute-dsl", "CUTE_DSL_CACHE_DIR", IMAGE, checks=NOTHING, frameworks=_TORCH),
    Kind(
        "flash-attention", "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR", IMAGE,
        settings={"FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED": "1"}, frameworks=_TORCH,
        checks=NOTHING, compiles_library_only=True,
    ),
    Kind(
        "humming", "HUMMING_CACHE_DIR", IMAGE, "{home}/.humming/cache", frameworks=_TORCH,
        checks=MTIME, compiles_library_only=True,
    ),
    BYTECODE,
    Kind("optix", "OPTIX_CACHE_PATH", IMAGE, "/var/tmp/OptixCache_{user}", frameworks=()),
    Kind("miopen", "MIOPEN_CUSTOM_CACHE_DIR", IMAGE, "{home}/.cache/miopen", frameworks=()),
    Kind(
        "tensorflow-xla", "TF_XLA_FLAGS", IMAGE, flag="--tf_xla_persistent_cache_directory",
        needs=("tensorflow", "2.9.3"), frameworks=("tensorflow",), bound_to_gpu=True,
    ),
    Kind(
        "xla-autotune", "XLA_FLAGS", IMAGE, flag="--xla_gpu_per_fusion_autotune_cache_dir",
        needs=("tensorflow", "2.18.1"), also_read_by=("jax", "0.4.36"), frameworks=("tensorflow",),
    ),
    Kind("huggingface", "HF_HUB_CACHE", DOWNLOADS, "{home}/.cache/huggingface/hub", opt_in=True),
    Kind("torch-hub", "TORCH_HOME", DOWNLOADS, "{home}/.cache/torch/hub", opt_in=True),
    Kind("mxnet-models", "MXNET_HOME", DOWNLOADS, "{home}/.mxnet", opt_in=True),
    Kind(
        "onnx-tensorrt",
        "ORT_TENSORRT_CACHE_PATH",
        IMAGE,
        settings={"ORT_TENSORRT_ENGINE_CACHE_ENABLE": "1"},
        opt_in=True, bound_to_gpu=True, checks=NOTHING,
    ),
    # It reads one file of tactics, which are not keyed by the model's settings.
    Kind(
        "tensorrt-llm", "TLLM_WARM_DIR", IMAGE, opt_in=True, bound_to_gpu=True, checks=NOTHING,
        subfolders={"TLLM_AUTOTUNER_CACHE_PATH": "tactics.json"},
    ),
    Kind(
        "mxnet-no-autotune", "", IMAGE, settings={"MXNET_CUDNN_AUTOTUNE_DEFAULT": "0"}, opt_in=True
    ),
    Kind("tensorflow-no-autotune", "", IMAGE, settings={"TF_CUDNN_USE_AUTOTUNE": "0"}, opt_in=True),
)  # fmt: skip


def select(
    enable: Iterable[str] = (), disable: Iterable[str] = (), custom: Iterable[Kind] = ()
) -> tuple[Kind, ...]:
    """One that can be stale ends with its build, unless the user has asked for it by name."""
    wanted, unwanted, custom = set(enable), set(disable), tuple(custom)
    # A kind of the user's own may have been built in since. It stays theirs, where it is.
    taken = {text for kind in custom for text in (kind.name, kind.variable)}
    built_in = (kind for kind in KINDS if not taken & {kind.name, kind.variable})
    return tuple(
        kind if kind.checks == CONTENT or kind.name in wanted else kind._replace(scope=IMAGE)
        for kind in (*built_in, *custom)
        if (kind.name in wanted or not kind.opt_in) and kind.name not in unwanted
    )


def is_safe(kind: Kind, frameworks: Mapping[str, str]) -> bool:
    """Whether the frameworks known to be in the image all accept this kind's setting."""
    rules = [kind.needs] if kind.needs else []
    if kind.also_read_by and kind.also_read_by[0] in frameworks:
        rules.append(kind.also_read_by)
    return all(
        version_tuple(frameworks.get(name, "")) >= version_tuple(first) for name, first in rules
    )
