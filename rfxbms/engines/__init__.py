"""One module for each method: it drives the kernels over a batch of checked tables."""
