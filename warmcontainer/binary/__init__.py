"""Readers for ELF files and CUDA fat binaries."""
