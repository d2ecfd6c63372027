"""Where Ray is: the emulator, or an address."""
