"""Two simulated CUDA devices and a simulated NCCL, for a CPU build of torch.

Tensors are real `cuda:N` tensors whose kernels run on the CPU. So torch starts autograd's device threads, applies
CUDA's autocast and refuses mixed devices. A test drives it through torch's own interface, as it would a GPU:

- Each device has one queue, which all its streams share. A collective or `torch.cuda._sleep` holds it up. Kernels
  then queue behind, `Stream.query()` is false, and the host waits at its next read.
- An index out of range is a device assert, and a wild pointer an illegal access. Either shows only once the queue
  has reached it, and from then on every call fails.
- Memory is counted, and limited by `set_per_process_memory_fraction`. Each device has its own generator.

It says nothing of speed, of races between streams, of the caching allocator, or of real kernels' results.
A process gets it by starting with `build.environment()`.
"""
