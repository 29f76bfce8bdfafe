"""The lab's qemu tier, for what needs a kernel. See docs/lab-vm.md."""
