"""Guards DDP wrappers, so that training goes on correctly when some parameters get no gradient."""
