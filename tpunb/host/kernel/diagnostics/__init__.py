"""Looking into a kernel: completion, the debugger, memory and traces."""
