"""A host's part in saves that needs no kernel: the catalog, and the working folder."""
