/* As much of a kernel module as depmod and modinfo read. Only the stand-in kernel knows "flavour". */
__attribute__((section(".modinfo"), used)) static const char modinfo[] =
    "name=" NAME "\0version=" VERSION "\0license=" LICENSE "\0flavour=" FLAVOUR
    "\0vermagic=" KERNEL " SMP mod_unload ";
