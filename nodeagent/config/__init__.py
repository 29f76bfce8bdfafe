"""From the bytes of configuration files to a typed `Config`. No I/O."""
