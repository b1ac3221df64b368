"""What can go wrong with a device. Processes that load no PyTorch report it too."""


class DeviceError(RuntimeError):
    """The device that was asked for cannot be used."""
