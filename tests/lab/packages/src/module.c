/* As much of a kernel module as depmod and modinfo read. */
__attribute__((section(".modinfo"), used)) static const char modinfo[] =
    "name=" NAME "\0version=" VERSION "\0license=" LICENSE "\0vermagic=" KERNEL " SMP mod_unload ";
