import contextlib

import pytest

from tests.support.cuda_files import NO_PTX, OLD, cubin, module, ptx
from warmcontainer.binary.fatbin import read_modules
from warmcontainer.binary.region import Region
from warmcontainer.cuda import architectures
from warmcontainer.cuda.architectures import parse_architecture
from warmcontainer.cuda.compatibility import cuda_for_driver, cuda_for_ptx, jit_entry, judge
from warmcontainer.cuda.inventory import Library

EXACT, FAMILY = 0x100000, 0x200000


def library(*modules):
    return Library("/lib.so", read_modules([Region.of_bytes(b"".join(modules))]))


@pytest.mark.parametrize(
    ("entries", "arch", "compiled"),
    [
        ([cubin(80), ptx(80)], 86, None),
        ([cubin(86), ptx(75)], 80, 75),
        ([ptx(60), ptx(70), ptx(90)], 86, 70),
        ([ptx(90, flags=EXACT)], 90, 90),
        ([ptx(90, flags=EXACT), ptx(80)], 100, 80),
        ([cubin(100, flags=EXACT), ptx(90)], 103, 90),
        ([ptx(100, flags=FAMILY)], 103, 100),
        ([ptx(100, flags=FAMILY)], 120, None),
        ([ptx(103, flags=FAMILY)], 100, None),
    ],
)
def test_the_driver_compiles_the_closest_ptx_that_fits(entries, arch, compiled):
    entry = jit_entry(library(module(*entries)).modules[0], arch)
    assert (entry and entry.arch) == compiled


def test_padding_between_modules_is_skipped():
    modules = library(OLD, bytes(1000), OLD, bytes(3)).modules
    assert [(m.offset, m.size) for m in modules] == [(0, len(OLD)), (len(OLD) + 1000, len(OLD))]


def test_modules_tuned_for_other_gpus_do_not_condemn_a_library():
    judgement = judge(library(OLD, *[module(cubin(60), cubin(70))] * 28), 90)
    assert (judgement.verdict, judgement.modules[:3], judgement.missing) == ("jit", (0, 1, 28), 0)


@pytest.mark.parametrize("arch", [75, 100])
def test_modules_that_skip_a_gpu_on_purpose_are_not_missing(arch):
    choosy = module(cubin(80), cubin(90), cubin(120))
    judgement = judge(library(module(cubin(arch)), choosy, choosy), arch)
    assert (judgement.verdict, judgement.missing) == ("native", 0)


def test_a_little_linked_in_ptx_does_not_save_a_library_whose_own_kernels_have_none():
    assert judge(library(OLD, NO_PTX, NO_PTX, NO_PTX), 90).verdict == "cannot-run"


def test_a_stub_that_fits_does_not_make_a_program_native():
    stub = module(cubin(75, payload=b"\x7fELF no kernels"))
    assert judge(library(stub, module(cubin(90))), 75).verdict == "cannot-run"


@pytest.mark.parametrize(
    ("version", "cuda"),
    [(602, (9, 2)), (604, (10, 1)), (708, (11, 8)), (807, (12, 8)), (900, (13, 0))],
)
def test_cuda_version_for_ptx(version, cuda):
    assert cuda_for_ptx(version) == cuda


@pytest.mark.parametrize(
    ("driver", "cuda"),
    [("580.178.04", (13, 0)), ("535", (12, 2)), ("430.50", (10, 1)), ("700.1", ()), ("", ())],
)
def test_cuda_version_for_driver(driver, cuda):
    assert cuda_for_driver(driver) == cuda


@pytest.mark.parametrize(
    ("arch", "spellings"),
    [
        (86, "sm_86,86,8.6,SM86,compute_86, 8.6 ,RTX 3090,rtx3090,3090,RTX-3080Ti,A10G,RTX A6000"),
        (90, "sm_90a,H100,h200,NVIDIA H100 80GB HBM3,GH200"),
        (75, "T4,Tesla T4,NVIDIA GeForce RTX 2080 Ti,Quadro RTX 6000,GTX 1660 SUPER"),
        (80, "A100,NVIDIA A100-SXM4-80GB,A30"),
        (89, "L4,L40S,RTX 4090,NVIDIA RTX 6000 Ada Generation"),
        (70, "V100,Tesla V100-SXM2-16GB,TITAN V"),
        (61, "GTX 1080 Ti,1080ti,P40,Quadro P4000"),
        (100, "100,10.0,B200"),
        (120, "12.0,sm_120,RTX 5090,RTX PRO 6000 Blackwell"),
        (120, "RTX 6000 pro,rtx5070ti,NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition"),
        (50, "GTX 950M,GeForce 940MX,Quadro K2200,Tesla M10,GTX 750"),
        (52, "Quadro M5000,GTX 970M,Tesla M60"),
        (61, "GeForce MX150,GT 1030,TITAN Xp,TITAN X (Pascal),Quadro P620"),
        (75, "Quadro T1000,NVIDIA T400 4GB,T4G,TITAN RTX,turing"),
        (86, "Quadro A4000,RTX 3050 Ti Laptop GPU,RTX 2050,NVIDIA A10-24Q"),
        (80, "NVIDIA A100-SXM4-40GB MIG 1g.5gb"),
        (87, "Orin,Jetson Orin Nano"),
        (53, "Jetson Nano,nano"),
        (121, "GB10,DGX Spark,spark"),
        (103, "B300"),
        (35, "K20c,K40m,Tesla K40,GTX 780"),
        (90, "H 100,NVIDIAH100,NVIDIAH10080GBHBM3,GH 200"),
        (89, "RTX4090D,L 40 S,NVIDIAL4,RTX6000AdaGeneration"),
        (80, "A 100,NVIDIAA100SXM480GB,A10080GB"),
        (70, "TITANV,TeslaV100,TITAN V 12GB"),
        (130, "sm_130,13.0"),
    ],
)
def test_architecture_spellings(arch, spellings):
    assert {text: parse_architecture(text) for text in spellings.split(",")} == dict.fromkeys(
        spellings.split(","), arch
    )


@pytest.mark.parametrize("text", ["", "8", "sm_", "8.60", "sm_99", "750", "A1000000", "RTX 6000"])
def test_an_unknown_or_ambiguous_gpu_is_refused(text):
    with pytest.raises(ValueError, match="not a GPU architecture"):
        parse_architecture(text)


@pytest.mark.parametrize(
    ("text", "near"), [("RTX 4095", "RTX 4090 (sm_89)"), ("RTX 6000", "Quadro RTX 6000 (sm_75)")]
)
def test_an_unknown_name_gets_the_nearest(text, near):
    with pytest.raises(ValueError) as caught:
        parse_architecture(text)
    assert near in str(caught.value)


def test_a_name_means_the_same_with_and_without_its_spaces():
    def parsed(text):
        with contextlib.suppress(ValueError):
            return parse_architecture(text)

    known = {name: parsed(name) for name, _, _ in architectures._models() if parsed(name)}
    assert len(known) > 500
    assert {name: parsed(name.replace(" ", "")) for name in known} == known
