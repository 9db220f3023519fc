"""How kernels run: in float64, in chunks, on every core and device, with a progress bar."""
