"""The typed, versioned messages between a client and a slice's driver."""
