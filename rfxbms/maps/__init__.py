"""Model selection at every voxel or vertex: mask, compute with the engines for tables, unmask."""
