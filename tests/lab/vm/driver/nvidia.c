/* What the agent sees of NVIDIA's module: it takes the GPUs, a character major and a file in /proc. */
#include <linux/fs.h>
#include <linux/module.h>
#include <linux/pci.h>
#include <linux/proc_fs.h>
#include <linux/seq_file.h>

#define NVIDIA_MAJOR 195

static const struct file_operations operations = {.owner = THIS_MODULE};
static const struct pci_device_id ids[] = {{PCI_DEVICE(PCI_VENDOR_ID_NVIDIA, PCI_ANY_ID)}, {}};

static int probe(struct pci_dev *device, const struct pci_device_id *id) { return 0; }
static struct pci_driver driver = {.name = "nvidia", .id_table = ids, .probe = probe};

static int show_version(struct seq_file *file, void *unused) {
    seq_puts(file, "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  " VERSION "  Release Build\n");
    return 0;
}

/* The other modules use this, so that they depend on this one as NVIDIA's do. */
int nvidia_major(void);
int nvidia_major(void) { return NVIDIA_MAJOR; }
EXPORT_SYMBOL(nvidia_major);

static int __init load(void) {
    int error = register_chrdev(NVIDIA_MAJOR, "nvidia", &operations);
    if (error) return error;
    if ((error = pci_register_driver(&driver))) {
        unregister_chrdev(NVIDIA_MAJOR, "nvidia");
        return error;
    }
    proc_create_single("version", 0444, proc_mkdir("driver/nvidia", NULL), show_version);
    return 0;
}

static void __exit unload(void) {
    remove_proc_subtree("driver/nvidia", NULL);
    pci_unregister_driver(&driver);
    unregister_chrdev(NVIDIA_MAJOR, "nvidia");
}

module_init(load);
module_exit(unload);
MODULE_VERSION(VERSION);
MODULE_LICENSE("Dual MIT/GPL");
