"""Stands in for libtpu, which gives a host a process index that need not be its worker id."""

import sys

if "tpunb.host.kernel" in " ".join(sys.orig_argv):
    import jax

    from tpunb.host.kernel.startup import jax_start

    initialize = jax.distributed.initialize

    def initialize_rotated(*, process_id, num_processes, partition_index, **options):
        rotated = (process_id + 1) % num_processes
        initialize(process_id=rotated, num_processes=num_processes, **options)

    jax.distributed.initialize = initialize_rotated
    jax_start._wait_for_listener = lambda _: None  # the rotation moves the coordinator too
