"""The CUDA driver, cuDNN and nvJPEG behind the device interface. Open a GPU with `gpu.device.discovery`."""
