"""vLLM's cache is on only where the line shows that no program of the user's runs."""

import shlex

import pytest

from warmcontainer.planner.server_command import users_program


@pytest.mark.parametrize(
    ("line", "program"),
    [
        ("vllm serve /model --port 80", ""),
        ("python3 -u -m vllm.entrypoints.openai.api_server --model x", ""),
        ("/opt/nvidia/nvidia_entrypoint.sh python3 -m sglang.launch_server", ""),
        ("tini -- env A=1 /usr/bin/vllm serve x", ""),
        ("bash -lc 'mkdir -p /a && exec vllm serve x --o \"a;b\" 2>&1'", ""),
        ("bash -c 'set -e\nvllm serve \\\n x'", ""),
        ("/usr/local/bin/vllm-nonroot-entrypoint.sh --model x", ""),
        ("""sh -c 'if [ -n "$A" ]; then vllm serve a; else exec vllm serve b; fi'""", ""),
        ("sh -c 'for n in 1 2; do vllm serve x || exit 1; done'", ""),
        ("sh -c 'if python check.py; then vllm serve x; fi'", "python"),
        ("python3 /app/serve.py", "python3"),
        ("python3 -m vllm_wrapper", "python3"),
        ("/entrypoint.sh vllm serve x", "entrypoint.sh"),
        ("uvicorn app:app", "uvicorn"),
        ("sh -c 'pip install plugin;vllm serve x'", "pip"),
        ("sh -c 'echo hi\npython app.py'", "python"),
        ("bash start.sh", "bash"),
        ("sleep infinity", "sleep"),
    ],
)
def test_the_users_program_is_named(line, program):
    assert users_program(shlex.split(line)) == program


@pytest.mark.parametrize(("args", "is_kept"), [("x", True), ("x, --trust-remote-code", False)])
def test_a_pods_command_counts(wc, tmp_path, args, is_kept):
    container = f"name: a, image: 'a@sha256:{'0' * 64}', command: [vllm, serve], args: [{args}]"
    (tmp_path / "pod.yaml").write_text(f"kind: Pod\nspec: {{containers: [{{{container}}}]}}\n")
    done = wc("generate", "k8s", "--from=pod.yaml", "--container=a", "--framework=pytorch")
    assert ("VLLM_CACHE_ROOT" in done.stdout) == is_kept
