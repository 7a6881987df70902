"""Generate kernels in LLVM IR, and compile them at run time. Importing LLVM is slow."""
