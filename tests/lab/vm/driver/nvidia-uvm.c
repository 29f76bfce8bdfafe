/* Takes whichever character major the kernel gives it. */
#include <linux/fs.h>
#include <linux/module.h>

int nvidia_major(void);

static const struct file_operations operations = {.owner = THIS_MODULE};
static int major;

static int __init load(void) {
    if (!nvidia_major()) return -ENODEV;
    major = register_chrdev(0, "nvidia-uvm", &operations);
    return major < 0 ? major : 0;
}

static void __exit unload(void) { unregister_chrdev(major, "nvidia-uvm"); }

module_init(load);
module_exit(unload);
MODULE_VERSION(VERSION);
MODULE_LICENSE("Dual MIT/GPL");
