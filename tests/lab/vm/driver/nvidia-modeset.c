/* Only depends on nvidia, whose major its device node shares. */
#include <linux/module.h>

int nvidia_major(void);

static int __init load(void) { return nvidia_major() ? 0 : -ENODEV; }
static void __exit unload(void) {}

module_init(load);
module_exit(unload);
MODULE_VERSION(VERSION);
MODULE_LICENSE("Dual MIT/GPL");
