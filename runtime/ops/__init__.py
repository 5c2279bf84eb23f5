"""Op contracts: what each op means, stated once and without a device."""
