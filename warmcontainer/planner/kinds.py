"""Every cache that warmcontainer keeps, one row each."""

from collections.abc import Iterable, Mapping

from warmcontainer.planner.kind import ROOT, Kind, Safety, Scope
from warmcontainer.text.units import version_tuple

DRIVER_MAX_BYTES = 4 << 30
SCOPES = tuple(Scope)
PER_BUILD = (Scope.IMAGE, Scope.NATIVE)

# Setting these would move access tokens into the cache, hide the image's own files, or change
# where pip and compileall write.
NEVER_SET = ("HOME", "XDG_CACHE_HOME", "HF_HOME", "PYTHONPYCACHEPREFIX")

_TORCH = ("pytorch",)
_PACKAGED, _UNCHECKED = Safety.PACKAGED, Safety.UNCHECKED
_CUT = "cut_binaries"
_XDG = "XDG_CACHE_HOME"

CUDA = Kind(
    "cuda", "CUDA_CACHE_PATH", Scope.DRIVER, "{home}/.nv/ComputeCache",
    {"CUDA_CACHE_MAXSIZE": str(DRIVER_MAX_BYTES)}, library_only=True, is_relocatable=True,
    fixed_path=f"{ROOT}/cuda",
)  # fmt: skip
# It builds Scope.CPU code with -march=native.
INDUCTOR = Kind(
    "inductor", "TORCHINDUCTOR_CACHE_DIR", Scope.CPU, "/tmp/torchinductor_{user}",
    frameworks=_TORCH, leftovers=_CUT, no_export_pattern="(aotautograd|precompiled_headers)/",
    entry_folder=r"triton/[^/]+/[^/]+/", fallbacks={"TMPDIR": "torchinductor_{user}"},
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
    unpacked_pattern=r".*/inductor_cache/", fallbacks={_XDG: "vllm"},
)  # fmt: skip
TRITON = Kind(
    "triton", "TRITON_CACHE_DIR", Scope.TAG, "{home}/.triton/cache", frameworks=_TORCH,
    leftovers="cut_triton_entries", entry_folder=r"[^/]+/",
    fallbacks={"TRITON_HOME": ".triton/cache"},
)  # fmt: skip
# Entries are named by the hash of their source. Only we write them, from the image's own files.
BYTECODE = Kind("bytecode", "", Scope.TAG, library_only=True, fixed_path=f"{ROOT}/bytecode")

KINDS = (
    CUDA,
    INDUCTOR,
    AOTAUTOGRAD,
    VLLM,
    TRITON,
    Kind(
        "jiterator", "PYTORCH_KERNEL_CACHE_PATH", Scope.TAG, "{home}/.cache/torch/kernels",
        frameworks=_TORCH, leftovers="cut_single_files", fallbacks={_XDG: "torch/kernels"},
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
    Kind(
        "cudnn-frontend", "CUDNN_FRONTEND_COMPILED_CACHE", Scope.IMAGE,
        "{home}/.cache/cudnn_frontend/compiled_plans", frameworks=_TORCH, safety=_PACKAGED,
        entry_folder=r".*/", fallbacks={_XDG: "cudnn_frontend/compiled_plans"},
    ),
    Kind(
        "cudnn-cake", "CUDNN_FRONTEND_CAKE_CACHE_DIR", Scope.IMAGE,
        "{home}/.cache/cudnn_frontend/cake", frameworks=_TORCH, safety=_PACKAGED,
        fallbacks={_XDG: "cudnn_frontend/cake"},
    ),
    Kind(
        "b12x", "B12X_COMPILE_CACHE_DIR", Scope.IMAGE, "{home}/.cache/b12x/compile",
        frameworks=_TORCH, safety=_PACKAGED, fallbacks={_XDG: "b12x/compile"},
    ),
    # One database, whose rows are keyed by the kernel's whole bytecode.
    Kind(
        "cutile", "CUDA_TILE_CACHE_DIR", Scope.TAG, "{home}/.cache/cutile-python",
        frameworks=_TORCH, fallbacks={_XDG: "cutile-python"},
    ),
    Kind(
        "gl-shaders", "__GL_SHADER_DISK_CACHE_PATH", Scope.TAG, "{home}/.cache/nvidia",
        frameworks=(), entry_folder=r".*/", fallbacks={_XDG: "nvidia"},
    ),
    # The results of MIOpen's search, by the shapes of each problem.
    Kind(
        "miopen-db", "MIOPEN_USER_DB_PATH", Scope.IMAGE, "{home}/.config/miopen", frameworks=(),
        library_only=True,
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
        fallbacks={_XDG: "torch_extensions"},
    ),
    # It freezes the values of globals, and misses a change in another file.
    Kind(
        "numba", "NUMBA_CACHE_DIR", Scope.IMAGE, "{home}/.cache/numba", frameworks=(),
        safety=_UNCHECKED, fallbacks={_XDG: "numba"},
    ),
    Kind(
        "warp", "WARP_CACHE_PATH", Scope.IMAGE, "{home}/.cache/warp", frameworks=(),
        safety=_UNCHECKED, fallbacks={_XDG: "warp"},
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
        "huggingface", "HF_HUB_CACHE", Scope.DOWNLOADS, "{home}/.cache/huggingface/hub",
        opt_in=True,
        fallbacks={"HUGGINGFACE_HUB_CACHE": "", "HF_HOME": "hub", _XDG: "huggingface/hub"},
    ),
    Kind(
        "torch-hub", "TORCH_HOME", Scope.DOWNLOADS, "{home}/.cache/torch/hub", opt_in=True,
        fallbacks={_XDG: "torch/hub"},
    ),
    # The variable also hides the modules that the image has prebuilt, and has hung vLLM.
    Kind("aiter", "AITER_JIT_DIR", Scope.IMAGE, "{home}/.aiter", opt_in=True, safety=_PACKAGED),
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
    taken = {text for kind in custom for text in (kind.name, kind.variable) if text}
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
