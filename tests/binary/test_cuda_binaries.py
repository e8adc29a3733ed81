"""The readers against real nvcc output, with cuobjdump and pyelftools as references."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile

from tests.support.cuda_fixtures import FIXTURES, cuobjdump, fixture
from warmcontainer.binary import elf, fatbin
from warmcontainer.binary.region import Region
from warmcontainer.cuda.compatibility import judge
from warmcontainer.scan.path_scan import scan_path


def scanned(name):
    inventory = scan_path(fixture(name))
    assert inventory.unreadable == ()
    (library,) = inventory.libraries
    return library


def entries(modules):
    return [entry for module in modules for entry in module.entries]


def ours(modules):
    kinds = {fatbin.CUBIN: "elf", fatbin.PTX: "ptx"}
    return [
        (kinds[e.kind], f"sm_{e.arch}{e.target}", *map(str, divmod(e.version, 100)))
        for e in entries(modules)
    ]


def theirs(*words):
    pattern = r"Fatbin (\w+) code:\n=+\narch = (\w+)\ncode version = \[(\d+),(\d+)\]"
    return re.findall(pattern, cuobjdump(*words))


@pytest.mark.parametrize("name", FIXTURES)
def test_entries_agree_with_cuobjdump(name):
    library = scanned(name)
    assert ours(library.modules) == theirs(library.path) != []
    assert sorted(ours(library.modules + library.relocatable)) == sorted(
        theirs("-all", library.path)
    )


@pytest.mark.parametrize(("name", "compression"), [("ptx", ""), ("lz4", "lz4"), ("zstd", "zstd")])
def test_ptx_is_the_text_that_cuobjdump_extracts(name, compression, tmp_path):
    library = scanned(name)
    ((module, entry),) = [(m, e) for m in library.modules for e in m.entries if e.kind == "ptx"]
    container = fixture(name).read_bytes()[module.offset : module.offset + module.size]
    cuobjdump("-xptx", "all", library.path, cwd=tmp_path)
    (extracted,) = tmp_path.glob("*.ptx")
    assert entry.compression == compression
    assert b".entry" in extracted.read_bytes()
    assert fatbin.read_ptx(container, entry).strip() == extracted.read_bytes().strip()


@pytest.mark.parametrize(
    ("name", "verdicts"),
    [
        ("cubin", {75: "cannot-run", 80: "native", 89: "native", 90: "cannot-run"}),
        ("ptx", {70: "cannot-run", 75: "jit", 120: "jit"}),
        ("both", {70: "cannot-run", 75: "native", 86: "native", 90: "jit"}),
        ("exact", {89: "cannot-run", 90: "native", 100: "cannot-run"}),
        ("family", {90: "cannot-run", 100: "native", 103: "native", 120: "cannot-run"}),
        ("lz4", {75: "native", 80: "jit"}),
        ("zstd", {75: "native", 80: "jit"}),
        ("rdc", {70: "cannot-run", 75: "native", 90: "jit"}),
    ],
)
def test_verdicts(name, verdicts):
    assert {arch: judge(scanned(name), arch).verdict for arch in verdicts} == verdicts


@pytest.mark.parametrize("name", ["cubin", "lz4", "zstd", "family"])
def test_the_module_that_nvcc_adds_when_linking_is_a_stub(name):
    assert [module.is_stub for module in scanned(name).modules] == [True, False]


def test_rdc_code_compiles_at_start_though_its_module_has_no_ptx():
    judgement = judge(scanned("rdc"), 90)
    assert judgement.modules == (0, 0, 1, 0)
    assert judgement.relocatable.jit == 1


@pytest.mark.parametrize("program", ["python", "ls", "both"])
def test_elf_facts_agree_with_pyelftools(program):
    path = {"python": sys.executable, "ls": shutil.which("ls")}.get(program) or fixture(program)
    found = elf.read_elf(Region.of_bytes(Path(path).read_bytes()))
    with open(path, "rb") as file:
        reference = ELFFile(file)
        tags = reference.get_section_by_name(".dynamic").iter_tags("DT_NEEDED")
        assert list(found.needed) == [tag.needed for tag in tags] != []
        sections = [s for s in reference.iter_sections() if s.name == ".nv_fatbin"]
    assert [(part.start, part.size) for part in found.fatbins] == [
        (section["sh_offset"], section["sh_size"]) for section in sections
    ]


def test_a_file_of_debug_symbols_is_not_a_library(tmp_path):
    subprocess.run(["objcopy", "--only-keep-debug", fixture("both"), "symbols"], check=True)
    inventory = scan_path(tmp_path / "symbols")
    assert (inventory.libraries, inventory.unreadable) == ((), ())


def test_a_bare_fat_binary_is_read_too(tmp_path):
    only = ["-O", "binary", "--only-section=.nv_fatbin"]
    subprocess.run(["objcopy", *only, fixture("both"), "code.fatbin"], check=True)
    (library,) = scan_path(tmp_path / "code.fatbin").libraries
    assert ours(library.modules) == ours(scanned("both").modules)
