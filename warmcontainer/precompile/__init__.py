"""Compile an image's modules with the host's driver, before the workload needs them.

Workers are processes, since the driver compiles one module at a time in each. The largest module
goes first.

A module that would end last is split over several threads, within one budget of cores and memory.
The driver files such a compile under another key, so the entry is refiled under the plain one. Each
driver and architecture must first show, on a small module, that this gives the same machine code
and a hit with the JIT disabled. That trial runs beside the first compiles, and no split entry is
filed before it has passed. If it fails, modules are compiled plainly, and `doctor` says why.

The container starts at once. If it has a GPU, one background process per cache watches what the
workload compiles: each new entry holds its PTX, which names the library. Libraries from before CUDA
11.7 load all their modules together, so the rest of those is compiled straight away. Then come a
framework's own code, and the libraries that the command is expected to load; but a framework's
cuFFT, cuRAND, cuSOLVER and cuSPARSE wait until they are used. A lazily loaded library is compiled
only after the workload has used three of its modules.

Only a scan of the whole image tells which libraries those are. If the workload is seen to be an old
framework before that ends, workers begin on the first cuBLAS, cuDNN or framework library that it
passes.

The workload and a worker would often compile the same large module side by side. So where waiting
is quicker, the workload's next look-up waits for the workers, on a lease on the cache's `index`. It
does not wait if a busy host starves them, and the kernel ends the lease if the process dies.
"""
