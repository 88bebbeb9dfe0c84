"""Running steps on the device."""
