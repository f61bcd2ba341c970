"""`phys-mamba compile`."""


def run_compile() -> None:
    """Compile and cache the CPU kernels for this computer, so that no later command or launch has to."""
    from ..streaming.warm_up import compile_all_kernels

    compile_all_kernels()
    print("the kernels are compiled")
