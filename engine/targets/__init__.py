"""One folder for each kind of device, which exports its `Backend`."""
