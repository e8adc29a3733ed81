"""Every cache that warmcontainer keeps, one row each."""

from collections.abc import Iterable, Mapping
from enum import Enum
from typing import NamedTuple

from warmcontainer.text.enums import TextEnum
from warmcontainer.text.units import version_tuple

# Paths inside containers never change: Triton stores full paths, and JAX hashes its own.
ROOT = "/var/cache/warmcontainer"
DRIVER_MAX_BYTES = 4 << 30


class Scope(TextEnum):
    """What a kind is kept per. `keys.part_for` turns a scope into a key."""

    DRIVER = "driver"
    """Per driver version and GPU architecture."""
    TAG = "tag"
    """Per Python (or image tag, if there is none), user and GPU architecture."""
    CPU = "cpu"
    """As TAG, and per CPU model."""
    IMAGE = "image"
    """Per build, user and GPU model."""
    NATIVE = "native"
    """As IMAGE, and per CPU model."""
    DOWNLOADS = "downloads"
    """Per user only."""


SCOPES = tuple(Scope)
PER_BUILD = (Scope.IMAGE, Scope.NATIVE)

# Setting these would move access tokens into the cache, hide the image's own files, or change
# where pip and compileall write.
NEVER_SET = ("HOME", "XDG_CACHE_HOME", "HF_HOME", "PYTHONPYCACHEPREFIX")


class Safety(Enum):
    """Whether a cache notices that its code has changed. This decides if it is on by default."""

    CHECKED = "checked"
    """Entries are looked up by everything that they were made from. On."""
    PACKAGED = "packaged"
    """Entries are made from the library's installed sources. On, unless those may be replaced."""
    UNCHECKED = "unchecked"
    """Entries can depend on the user's code or data without noticing a change. Off."""


class Kind(NamedTuple):
    """One library's cache, and how to keep it."""

    name: str
    variable: str
    """Names the folder. Empty for a row whose folder has no variable, or that has no folder."""
    scope: Scope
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
    """Whether it is off by default for another reason than its safety."""
    frameworks: tuple[str, ...] | None = None
    """Those whose generated files keep it. None stands for all."""
    bound_to_gpu: bool = False
    """Whether an entry is an error on another GPU model, and not a miss."""
    leftovers: str = ""
    """Names the function of `store.leftovers` that finds what a killed container leaves."""
    safety: Safety = Safety.CHECKED
    compiles_models: bool = False
    """Whether a packaged kind also compiles model code of the user's, if it is given any."""
    library_only: bool = False
    """Whether a checked kind holds nothing of the user's program."""
    no_export_pattern: str = ""
    """A pattern for the start of paths that must not leave this host."""
    entry_folder: str = ""
    """A pattern for the start of paths whose files are usable only together."""
    is_users_own: bool = False
    subfolders: Mapping[str, str] = {}
    """More variables, each for a path below the kind's own."""
    is_relocatable: bool = False
    """Whether its entries work at any path and in any build, so that we may move them."""
    fixed_path: str = ""
    """Its path in the container, if that is not in its scope's folder. It is mounted alone."""

    @property
    def holds_program(self) -> bool:
        """Whether entries can hold the constants, data or source lines of the user's program."""
        return not self.library_only and self.safety is not Safety.PACKAGED

    @property
    def is_bound_to_hardware(self) -> bool:
        """Whether its entries can crash on another CPU or GPU model."""
        return self.scope in (Scope.CPU, Scope.NATIVE) or self.bound_to_gpu

    @property
    def path(self) -> str:
        """Its folder in the container."""
        return self.fixed_path or f"{ROOT}/{self.scope}/{self.name}"


_TORCH = ("pytorch",)
_PACKAGED, _UNCHECKED = Safety.PACKAGED, Safety.UNCHECKED
_CUT = "cut_binaries"

CUDA = Kind(
    "cuda", "CUDA_CACHE_PATH", Scope.DRIVER, "{home}/.nv/ComputeCache",
    {"CUDA_CACHE_MAXSIZE": str(DRIVER_MAX_BYTES)}, library_only=True, is_relocatable=True,
    fixed_path=f"{ROOT}/cuda",
)  # fmt: skip
# It builds Scope.CPU code with -march=native.
INDUCTOR = Kind(
    "inductor", "TORCHINDUCTOR_CACHE_DIR", Scope.CPU, "/tmp/torchinductor_{user}",
    frameworks=_TORCH, leftovers=_CUT, no_export_pattern="aotautograd/",
    entry_folder=r"triton/[^/]+/[^/]+/",
)  # fmt: skip
# It misses a changed backward of a custom operator. It is a folder inside Inductor's, and is
# turned off by an empty mount, because vLLM refuses to start with TORCHINDUCTOR_AUTOGRAD_CACHE=0.
AOTAUTOGRAD = Kind(
    "aotautograd", "", Scope.NATIVE, frameworks=_TORCH, safety=_UNCHECKED,
    fixed_path=f"{INDUCTOR.path}/aotautograd",
)  # fmt: skip
# It skips Dynamo's guards, and keeps an Inductor cache inside its own.
VLLM = Kind(
    "vllm", "VLLM_CACHE_ROOT", Scope.NATIVE, "{home}/.cache/vllm", frameworks=_TORCH,
    leftovers=_CUT, safety=_PACKAGED, compiles_models=True, fixed_path=f"{ROOT}/{Scope.CPU}/vllm",
    no_export_pattern=r"assets/|.*/cache_key_factors\.json",
    entry_folder=r"torch_compile_cache/(torch_aot_compile/)?[^/]+/|deep_gemm/cache/[^/]+/",
)  # fmt: skip
TRITON = Kind(
    "triton", "TRITON_CACHE_DIR", Scope.TAG, "{home}/.triton/cache", frameworks=_TORCH,
    leftovers="cut_triton_entries", entry_folder=r"[^/]+/",
)  # fmt: skip
# Entries are named by the hash of their source. Only `warm` writes them, from the image's files.
BYTECODE = Kind("bytecode", "", Scope.IMAGE, library_only=True, fixed_path=f"{ROOT}/bytecode")

KINDS = (
    CUDA,
    INDUCTOR,
    AOTAUTOGRAD,
    VLLM,
    TRITON,
    Kind(
        "jiterator", "PYTORCH_KERNEL_CACHE_PATH", Scope.TAG, "{home}/.cache/torch/kernels",
        frameworks=_TORCH, leftovers="cut_single_files",
    ),
    Kind(
        "jax", "JAX_COMPILATION_CACHE_DIR", Scope.TAG, "",
        {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}, frameworks=("jax",),
        leftovers="truncated_jax_entries",
    ),
    Kind(
        "deepgemm", "DG_JIT_CACHE_DIR", Scope.TAG, "{home}/.deep_gemm", frameworks=_TORCH,
        leftovers=_CUT, library_only=True, entry_folder=r"cache/[^/]+/",
    ),
    Kind(
        "sglang", "SGLANG_CACHE_DIR", Scope.IMAGE, "{home}/.cache/sglang", frameworks=_TORCH,
        leftovers=_CUT, safety=_PACKAGED, compiles_models=True,
        subfolders={"SGLANG_DG_CACHE_DIR": "deep_gemm", "SGLANG_JIT_CACHE_DIR": "jit"},
        # Beside its kernels, it keeps weights and tables of the model.
        no_export_pattern="(?!(deep_gemm|jit|cute_aot|flashinfer)/)", entry_folder=r".*/",
    ),
    Kind(
        "flashinfer", "FLASHINFER_WORKSPACE_BASE", Scope.IMAGE, "{home}/.cache/flashinfer",
        frameworks=_TORCH, leftovers=_CUT, safety=_PACKAGED,
    ),
    Kind(
        "humming", "HUMMING_CACHE_DIR", Scope.IMAGE, "{home}/.humming/cache", frameworks=_TORCH,
        leftovers=_CUT, safety=_PACKAGED, entry_folder=r".*/",
    ),
    BYTECODE,
    Kind("optix", "OPTIX_CACHE_PATH", Scope.IMAGE, "/var/tmp/OptixCache_{user}", frameworks=()),
    Kind(
        "miopen", "MIOPEN_CUSTOM_CACHE_DIR", Scope.IMAGE, "{home}/.cache/miopen", frameworks=(),
        library_only=True,
    ),
    Kind(
        "tensorflow-xla", "TF_XLA_FLAGS", Scope.IMAGE, flag="--tf_xla_persistent_cache_directory",
        needs=("tensorflow", "2.9.3"), frameworks=("tensorflow",), bound_to_gpu=True,
        leftovers="cut_single_files",
    ),
    Kind(
        "xla-autotune", "XLA_FLAGS", Scope.IMAGE, flag="--xla_gpu_per_fusion_autotune_cache_dir",
        needs=("tensorflow", "2.18.1"), also_read_by=("jax", "0.4.36"), frameworks=("tensorflow",),
        leftovers="cut_single_files",
    ),
    # It misses a changed header.
    Kind(
        "cupy", "CUPY_CACHE_DIR", Scope.IMAGE, "{home}/.cupy/kernel_cache", frameworks=(),
        safety=_UNCHECKED,
    ),
    # It goes by the times of its sources.
    Kind(
        "torch-extensions", "TORCH_EXTENSIONS_DIR", Scope.IMAGE, "{home}/.cache/torch_extensions",
        frameworks=_TORCH, leftovers="torch_extension_locks", safety=_UNCHECKED,
    ),
    # It freezes the values of globals, and misses a change in another file.
    Kind(
        "numba", "NUMBA_CACHE_DIR", Scope.IMAGE, "{home}/.cache/numba", frameworks=(),
        safety=_UNCHECKED,
    ),
    Kind(
        "warp", "WARP_CACHE_PATH", Scope.IMAGE, "{home}/.cache/warp", frameworks=(),
        safety=_UNCHECKED,
    ),
    Kind(
        "tilelang", "TILELANG_CACHE_DIR", Scope.IMAGE, "{home}/.tilelang/cache", frameworks=_TORCH,
        safety=_UNCHECKED, entry_folder=r".*/",
    ),
    Kind(
        "tvm-ffi", "TVM_FFI_CACHE_DIR", Scope.IMAGE, "{home}/.cache/tvm-ffi", frameworks=_TORCH,
        safety=_UNCHECKED,
    ),
    Kind("quack", "QUACK_CACHE_DIR", Scope.IMAGE, frameworks=_TORCH, safety=_UNCHECKED),
    Kind("cute-dsl", "CUTE_DSL_CACHE_DIR", Scope.IMAGE, frameworks=_TORCH, safety=_UNCHECKED),
    # It compiles the user's score and mask functions, without the helpers that they call.
    Kind(
        "flash-attention", "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR", Scope.IMAGE,
        settings={"FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED": "1"}, frameworks=_TORCH,
        safety=_UNCHECKED,
    ),
    Kind(
        "huggingface", "HF_HUB_CACHE", Scope.DOWNLOADS, "{home}/.cache/huggingface/hub", opt_in=True
    ),
    Kind("torch-hub", "TORCH_HOME", Scope.DOWNLOADS, "{home}/.cache/torch/hub", opt_in=True),
    Kind("mxnet-models", "MXNET_HOME", Scope.DOWNLOADS, "{home}/.mxnet", opt_in=True),
    Kind(
        "onnx-tensorrt", "ORT_TENSORRT_CACHE_PATH", Scope.IMAGE,
        settings={"ORT_TENSORRT_ENGINE_CACHE_ENABLE": "1"}, opt_in=True, bound_to_gpu=True,
        safety=_UNCHECKED,
    ),
    # It reads one file of tactics, which are not keyed by the model's settings.
    Kind(
        "tensorrt-llm", "TLLM_WARM_DIR", Scope.IMAGE, opt_in=True, bound_to_gpu=True,
        safety=_UNCHECKED, subfolders={"TLLM_AUTOTUNER_CACHE_PATH": "tactics.json"},
    ),
    # With this switch, Triton fails on a tuned value that JSON cannot hold, such as a dtype.
    Kind(
        "triton-autotune", "", Scope.TAG, settings={"TRITON_CACHE_AUTOTUNING": "1"},
        frameworks=_TORCH, opt_in=True,
    ),
    Kind(
        "mxnet-no-autotune", "", Scope.IMAGE, settings={"MXNET_CUDNN_AUTOTUNE_DEFAULT": "0"},
        opt_in=True,
    ),
    Kind(
        "tensorflow-no-autotune", "", Scope.IMAGE, settings={"TF_CUDNN_USE_AUTOTUNE": "0"},
        opt_in=True,
    ),
)  # fmt: skip
BY_NAME = {kind.name: kind for kind in KINDS}


def select(
    enable: Iterable[str] = (), disable: Iterable[str] = (), custom: Iterable[Kind] = ()
) -> tuple[Kind, ...]:
    """Return the kinds that a plan considers.

    Unchecked kinds are among them even if they are off, so that the plan can suggest them.
    """
    wanted, unwanted, custom = set(enable), set(disable), tuple(custom)
    # A kind of the user's own may have been built in since. It stays theirs, where it is.
    taken = {text for kind in custom for text in (kind.name, kind.variable)}
    built_in = (kind for kind in KINDS if not taken & {kind.name, kind.variable})
    return tuple(
        kind
        for kind in (*built_in, *custom)
        if (kind.name in wanted or not kind.opt_in) and kind.name not in unwanted
    )


def is_safe(kind: Kind, frameworks: Mapping[str, str]) -> bool:
    """Return whether the frameworks known to be in the image all accept this kind's setting."""
    rules = [kind.needs] if kind.needs else []
    if kind.also_read_by and kind.also_read_by[0] in frameworks:
        rules.append(kind.also_read_by)
    return all(
        version_tuple(frameworks.get(name, "")) >= version_tuple(first) for name, first in rules
    )
