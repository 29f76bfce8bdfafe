"""The lab's qemu tier, for what needs a kernel. See docs/development/lab-vm.md."""
