"""Expert sidecars: a copy of a checkpoint's Experts, laid out for reading on demand."""
