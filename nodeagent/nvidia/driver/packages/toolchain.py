"""What a kernel's configuration says about the tools that build a module for it."""

import re

from nodeagent.system import files, programs


def _configuration(kernel: str) -> str:
    """The copy in /boot is there before the headers are."""
    return files.read(f"/boot/config-{kernel}") or files.read(f"/lib/modules/{kernel}/build/.config") or ""


def parse_compiler(configuration: str) -> str | None:
    """The versioned gcc that built the kernel, such as gcc-12. None where that was the default compiler."""
    match = re.search(r'^CONFIG_CC_VERSION_TEXT="(?:[\w-]*-)?(gcc-[0-9]+) ', configuration, re.M)
    return match[1] if match else None


def compiler(kernel: str) -> str | None:
    """The versioned gcc that built that kernel, if its configuration names one."""
    return parse_compiler(_configuration(kernel))


def missing_tools(kernel: str) -> list[str]:
    """The programs that DKMS needs for that kernel and does not depend on. Each is its package's name too.

    DKMS takes the kernel's own compiler if it is installed. Otherwise it takes the default one, which on
    Ubuntu 22.04 is too old for the flags of most 6.x kernels.
    """
    configuration = _configuration(kernel)
    tools = [parse_compiler(configuration)]
    if "\nCONFIG_MODULE_COMPRESS_ZSTD=y" in configuration:
        tools.append("zstd")
    return [tool for tool in tools if tool and not programs.find(tool)]
