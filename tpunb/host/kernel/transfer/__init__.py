"""Push, pull, sync and fetch, at the kernel's end."""
