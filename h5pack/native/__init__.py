"""The C++ kernels, each beside its plain twin."""
