"""The phases of a start, by the messages that frameworks print around them. All in lower case."""

from typing import NamedTuple

from warmcontainer.doctor import findings
from warmcontainer.doctor.findings import Finding, Severity

KEEP_THE_CACHE = (
    "Start the container with `warmcontainer run` in place of `docker run`, so that it compiles "
    "once. `warmcontainer doctor IMAGE` names the libraries and the lasting fix."
)
_WARM_IT = (
    "Start the container with `warmcontainer run`, so that it compiles once. `warmcontainer warm` "
    "does that ahead of time."
)


class Phase(NamedTuple):
    """One phase of a start, and the messages that mark it."""

    finding: Finding | None
    """None for work that is no part of a start, and only ends the phase before it."""
    begins: tuple[str, ...] = ()
    ends: tuple[str, ...] = ()
    """Such a message also accounts for the silence before it."""
    reach: int = 500
    """For how many lines it lasts, if nothing ends it."""
    is_inner: bool = False
    """It runs inside another phase, whose last message then does not speak for it."""
    is_repeated: bool = False
    """Each of its last messages reports another wait, even on the very next line."""


def _cured(code: str, summary: str, fix: str = _WARM_IT, *, is_guess: bool = False) -> Finding:
    """Return the finding of a phase that a cache removes."""
    return Finding(code, Severity.WARNING, summary, (), fix, cache_helps=True, is_guess=is_guess)


def _not_compiling(code: str, summary: str, fix: str) -> Finding:
    """Return the finding of a phase that no compile cache shortens."""
    return Finding(code, Severity.INFO, summary, (), fix, cache_helps=False)


JIT_WARNING = _cured(
    "tensorflow-jit-warning",
    "TensorFlow has no native code for this GPU, so the driver compiles its PTX. It prints this "
    "warning even when the cache is warm.",
    KEEP_THE_CACHE,
)
REQUEST_JIT = _cured(
    "request-jit",
    "Kernels were compiled while requests waited.",
    "Use `warmcontainer run`, so that each compiles once. `warmcontainer warm --request` with "
    "requests like yours does that ahead of time.",
)
CONVOLUTION_SEARCH = findings.convolution_search()
_LIKELY_JIT = Finding(
    "driver-jit-likely",
    Severity.WARNING,
    "The framework paused where it first uses the GPU. The likely cause is the driver compiling "
    "PTX, which a cache removes, but the log cannot rule out reading data.",
    (),
    "`warmcontainer doctor IMAGE` says for certain. If it says `jit`, use `warmcontainer run`.",
    cache_helps=True,
    is_guess=True,
)
_OPENED = ("libcublas", "libcudnn", "cublas64", "cudnn64")
_XLA_ALARM = ("slow_operation_alarm", "very slow compile")

PHASES = (
    Phase(
        _cured(
            "tensorflow-jit-pause",
            "TensorFlow paused where it loads its GPU code. The likely cause is the driver "
            "compiling PTX, because a library has no native code for this GPU.",
            KEEP_THE_CACHE,
            is_guess=True,
        ),
        begins=(
            *("adding visible gpu devices", "created tensorflow device", "created device /"),
            *(f"successfully opened dynamic library {name}" for name in _OPENED),
            "loaded cudnn version",
        ),
        reach=20,
    ),
    Phase(JIT_WARNING, begins=("jit-compiled from ptx",), reach=20),
    Phase(CONVOLUTION_SEARCH, begins=("running performance tests to find the best",), reach=5),
    Phase(
        _LIKELY_JIT,
        begins=("legacy_json_util.cc", "storagemanager for gpu", "start training with [gpu"),
        reach=5,
    ),
    Phase(_LIKELY_JIT, begins=("ggml_cuda_init", "loaded cuda backend", "cuda.0.archs="), reach=4),
    Phase(REQUEST_JIT, begins=("jit compilation during inference",), reach=1),
    Phase(
        _cured(
            "shader-compile",
            "Shaders or render kernels were being compiled.",
            "Use `warmcontainer run`, which keeps the driver's and OptiX's. For a program's own "
            "folder, such as Omniverse's, `warmcontainer verify` prints the line to add.",
        ),
        begins=(
            *(
                "waiting for rtpso",
                "compiling shaders",
                "shader compilation",
                "ray tracing shaders",
            ),
            *("loading render kernels", "loading denoising kernels", "compiling cuda kernel"),
        ),
        reach=3,
    ),
    Phase(
        _cured(
            "engine-build",
            "TensorRT or MIGraphX was compiling the model for this GPU.",
            "Have the program save its engine, in a mount or in a kind of your own with a `path`. "
            "For ONNX Runtime's TensorRT, use `warmcontainer run --warm-enable onnx-tensorrt`.",
        ),
        begins=(
            *("timing cache in use", "model compile: begin", "building tensorrt engine"),
            *("building engine", "building trt engine", "building an engine"),
            *("trying to create engine", "building the tensorrt engine", "invalid timing cache"),
            *("serializing engine", "creating new plan cache", "prepare trt engine"),
        ),
        ends=(
            *("output network tensors", "engine generation completed", "model compile: complete"),
            *("serialize cuda engine", "total time of building", "engine serialized"),
        ),
        reach=50,
    ),
    Phase(_LIKELY_JIT, tuple(f"require{s}{q}cu" for s in ("", " ", "(") for q in "'\""), reach=1),
    Phase(
        _cured("xla-compile", "XLA compiled a function, for JAX or for TensorFlow."),
        begins=_XLA_ALARM[1:],
        ends=(*_XLA_ALARM, "finished xla compilation of", "compiled cluster using xla"),
        reach=3,
    ),
    Phase(
        _cured("torch-compile", "`torch.compile` compiled the model."),
        begins=("dynamo bytecode transform time",),
        ends=("compiling a graph for", "cache the graph of", "cache the graph for"),
        reach=20,
    ),
    Phase(
        _cured(
            "kernel-jit",
            "A library compiled GPU kernels, or a PyTorch extension.",
            f"{_WARM_IT} `warmcontainer verify` names a kind that is off, as aiter's is.",
        ),
        begins=(
            *("entering deepgemm jit pre-compile", "try deepgemm jit compiling"),
            *("flashinfer.jit: loading jit ops", "building extension module"),
            *("[aiter] start build", "waiting for baton release"),
        ),
        ends=(
            "finished loading jit ops",
            "loading extension module",
            "time to load ",
            "finish build [",
        ),
        reach=50,
        is_inner=True,
    ),
    Phase(
        _cured(
            "kernel-jit",
            "Warp compiled its kernels.",
            "Use `warmcontainer run --warm-enable warp`, so that each compiles once.",
        ),
        ends=("ms  (compiled)", "ms (compiled)"),
        is_repeated=True,
    ),
    Phase(
        _not_compiling(
            "graph-tracing",
            "`torch.compile` traced the model's Python, which it does before it looks in a cache.",
            "A vLLM that keeps ahead-of-time compiles skips it. So does --enforce-eager, which "
            "serves more slowly.",
        ),
        ends=("for vllm's torch.compile", "dynamo bytecode transform time"),
    ),
    Phase(
        _not_compiling(
            "autotuning",
            "A library was timing its kernels, to choose the fastest for each shape.",
            "Where the library saves its choices, `warmcontainer run` keeps them. Otherwise turn "
            "the search off, at some cost in speed: see vLLM's --no-enable-flashinfer-autotune.",
        ),
        begins=("autotuning process starts", "triton autotuning for function"),
        ends=("autotuning process ends", "autotune benchmarking takes", "best config selected"),
    ),
    Phase(
        _not_compiling(
            "loading-weights",
            "The model's weights were being read, or fetched if they were not there.",
            "Keep them on a fast local disk, in a mount that outlives the container.",
        ),
        begins=(
            *("starting to load model", "load weight begin", "checkpoint shards"),
            *("checkpoint files", "loading safetensors weights", "loading weights"),
        ),
        ends=("loading weights took", "model loading took", "load weight end"),
    ),
    Phase(
        _not_compiling(
            "downloading",
            "Files were being downloaded.",
            "Mount a lasting folder where they go, or name `huggingface` in the `enable` setting.",
        ),
        begins=("downloading",),
        ends=("time spent downloading weights",),
        reach=20,
        is_inner=True,
    ),
    Phase(
        _not_compiling(
            "graph-capture",
            "CUDA graphs were being captured. They live in the GPU's memory and cannot be saved.",
            "Capture fewer batch sizes, or none, at some cost in speed: see vLLM's "
            "--enforce-eager and SGLang's --cuda-graph-max-bs.",
        ),
        begins=(
            *("capturing cuda graph", "capturing cudagraphs", "graph begin"),
            *("creating cuda graph", "cuda graph warmup"),
        ),
        ends=("graph capturing finished", "graph end"),
    ),
    Phase(
        None,
        begins=(
            *("samples/s", "images/s", "tokens/s", "loss:", "loss=", "loss =", "epoch 2/"),
            *("directly load", "fired up and ready", "startup complete", "listening on"),
        ),
    ),
)
