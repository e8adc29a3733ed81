"""`--warm-up auto` picks its workload and interpreter from the image."""

RUN = ("run", "--rm", "--pull=never", "--network=none")
SHOW_IMPORTS = '#!/bin/sh\necho "$2" | grep ^import\n'


def test_the_images_framework_runs_on_its_python_and_not_its_entrypoint(wc, make_image):
    files = {"opt/env/python": SHOW_IMPORTS, "opt/env/mxnet-1.6.0.dist-info/METADATA": ""}
    image = make_image("ENV PATH=/opt/env:/bin", 'ENTRYPOINT ["echo", "app"]', files=files)

    done = wc(*RUN, "--warm-up=auto", image)

    assert "import mxnet" in done.stderr and done.stdout == "app\n"
    assert "import mxnet" in wc("generate", "compose", image, "--warm-up=auto").stdout


def test_an_image_with_no_python_has_no_workload(wc, image):
    done = wc("generate", "compose", image, "--warm-up=auto")
    assert "no built-in warm-up" in done.stderr and "app-warm-up" not in done.stdout
