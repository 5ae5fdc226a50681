"""All that touches the device."""
