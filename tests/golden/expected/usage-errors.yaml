explain no-such-error:
  exit: 2
  stderr: |
    E2 the command line is wrong
      no error is called 'no-such-error'; `nodeagent explain` lists them
      next: See `nodeagent --help`.
  error:
    code: 2
    name: usage
    message: no error is called 'no-such-error'; `nodeagent explain` lists them
    remedy: See `nodeagent --help`.
plan --sku Standard_NC6 --os windows:
  exit: 2
  stderr: |
    E2 the command line is wrong
      --os must be one of ubuntu-22.04, ubuntu-24.04, ubuntu-26.04, debian-12, debian-13, azurelinux-3, mariner-2, rhel-9, acl, flatcar
      next: See `nodeagent --help`.
  error:
    code: 2
    name: usage
    message: --os must be one of ubuntu-22.04, ubuntu-24.04, ubuntu-26.04, debian-12, debian-13, azurelinux-3, mariner-2, rhel-9, acl, flatcar
    remedy: See `nodeagent --help`.
plan --sku a/b --os debian-12:
  exit: 2
  stderr: |
    E2 the command line is wrong
      nodeagent plan: argument --sku: 'a/b' is not a VM size such as Standard_ND96isr_H100_v5
      next: See `nodeagent --help`.
  error:
    code: 2
    name: usage
    message: 'nodeagent plan: argument --sku: ''a/b'' is not a VM size such as Standard_ND96isr_H100_v5'
    remedy: See `nodeagent --help`.
plan --root /no/such/directory:
  exit: 2
  stderr: |
    E2 the command line is wrong
      --root /no/such/directory is not a directory
      next: See `nodeagent --help`.
  error:
    code: 2
    name: usage
    message: --root /no/such/directory is not a directory
    remedy: See `nodeagent --help`.
doctor --root /no/such/directory:
  exit: 2
  stderr: |
    E2 the command line is wrong
      --root /no/such/directory is not a directory
      next: See `nodeagent --help`.
  error:
    code: 2
    name: usage
    message: --root /no/such/directory is not a directory
    remedy: See `nodeagent --help`.
doctor --root /no/such/directory --timeout soon:
  exit: 2
  stderr: |
    E2 the command line is wrong
      nodeagent doctor: argument --timeout: 'soon' is not a time such as 90, 90s, 15m or 1h30m
      next: See `nodeagent --help`.
  error:
    code: 2
    name: usage
    message: 'nodeagent doctor: argument --timeout: ''soon'' is not a time such as 90, 90s, 15m or 1h30m'
    remedy: See `nodeagent --help`.
